#include "cli/table.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

constexpr size_t kGap = 2;
// A longer cell shifts the rest of its own row only, so one long name cannot spoil a screen.
constexpr size_t kWidestColumn = 64;

// In a terminal's columns, up to kWidestColumn. fmt knows which characters take two.
size_t Width(const std::string& cell) {
  const size_t padding = fmt::formatted_size("{:{}}", cell, kWidestColumn) - cell.size();
  return kWidestColumn - padding;
}

}  // namespace

std::string FormatTable(std::vector<Cells> rows) {
  std::vector<size_t> widths;
  for (Cells& row : rows) {
    std::ranges::transform(row, row.begin(), Printable);
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], Width(row[column]));
    }
  }
  std::string text;
  for (const Cells& row : rows) {
    std::string line;
    for (size_t column = 0; column < row.size(); ++column) {
      line += row[column];
      line.append(widths[column] - Width(row[column]) + (widths[column] > 0 ? kGap : 0), ' ');
    }
    line.erase(line.find_last_not_of(' ') + 1);
    text += line + '\n';
  }
  return text;
}

}  // namespace tensorlease::daemon
