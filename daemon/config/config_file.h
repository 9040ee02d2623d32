// The configuration file: YAML, read and written.
#pragma once

#include <string>
#include <string_view>

#include "base/result.h"
#include "config/config.h"

namespace tensorlease::daemon {

// Gives `config` with what the text sets changed. An error starts with "FILE:LINE: ".
Result<Config> ParseConfig(std::string_view text, std::string_view file, Config config = {});

Result<Config> LoadConfig(const std::string& file, Config config = {});

// Every setting, as a file that ParseConfig reads back the same.
std::string FormatConfig(Config config);

}  // namespace tensorlease::daemon
