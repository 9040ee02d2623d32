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

void Table::AddRow(std::vector<std::string> cells) {
  std::ranges::transform(cells, cells.begin(), Printable);
  rows_.push_back(std::move(cells));
}

std::string Table::Format() const {
  std::vector<size_t> widths;
  for (const auto& row : rows_) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], Width(row[column]));
    }
  }
  std::string text;
  for (const auto& row : rows_) {
    std::string line;
    for (size_t column = 0; column < row.size(); ++column) {
      line += row[column];
      line.append(widths[column] - Width(row[column]) + kGap, ' ');
    }
    line.erase(line.find_last_not_of(' ') + 1);
    text += line + '\n';
  }
  return text;
}

}  // namespace tensorlease::daemon
