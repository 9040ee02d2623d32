#include "cli/terminal.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>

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

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool OnTerminal() {
  return isatty(STDOUT_FILENO) == 1 && Variable("TERM") != "dumb";
}

std::string Highlighted(std::string_view text, Colour colour) {
  if (!OnTerminal() || !Variable("NO_COLOR").empty()) {
    return std::string(text);
  }
  const std::string_view word = text.substr(0, text.find(' '));
  return fmt::format("\x1b[1;{}m{}\x1b[0m{}", static_cast<int>(colour), word,
                     text.substr(word.size()));
}

std::string Redrawn(std::string_view screen) {
  winsize size = {};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row == 0 || size.ws_col == 0) {
    size = {.ws_row = 24, .ws_col = 80};
  }
  // Scrolling would lose the verdict. A line's bytes are never fewer than its columns.
  size_t end = 0;
  size_t rows = 0;
  while (end < screen.size()) {
    const size_t length = std::min(screen.find('\n', end), screen.size()) - end;
    rows += 1 + length / size.ws_col;
    if (rows >= size.ws_row && end > 0) {
      break;
    }
    end += length + 1;
  }
  return fmt::format("\x1b[H\x1b[J{}", screen.substr(0, end));
}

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

Result<> FlushOutput() {
  if (std::fflush(stdout) != 0) {
    return Fail(v1::REASON_INTERNAL, "cannot write to standard output: {}", ErrnoText(errno));
  }
  return {};
}

}  // namespace tensorlease::daemon
