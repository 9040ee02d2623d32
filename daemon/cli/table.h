#pragma once

#include <string>
#include <vector>

namespace tensorlease::daemon {

using Cells = std::vector<std::string>;

// In columns that line up, without those that are empty. Cells may hold anyone's text: they are
// made printable.
std::string FormatTable(std::vector<Cells> rows);

}  // namespace tensorlease::daemon
