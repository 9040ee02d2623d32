#pragma once

#include <string>
#include <string_view>

#include "base/result.h"

namespace tensorlease::daemon {

// Undoes what editors and web pages do to a file unseen. Gives UTF-8 with no BOM, with lines that
// end in LF, and with plain spaces. Fails, with "FILE:LINE: ", on control characters.
Result<std::string> ToPlainText(std::string_view bytes, std::string_view file);

}  // namespace tensorlease::daemon
