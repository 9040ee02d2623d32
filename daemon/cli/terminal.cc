#include "cli/terminal.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>

namespace tensorlease::daemon {
namespace {

std::string_view Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

winsize TerminalSize() {
  winsize size = {};
  const bool known = ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row * size.ws_col > 0;
  return known ? size : winsize{.ws_row = 24, .ws_col = 80};
}

}  // namespace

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
  const winsize size = TerminalSize();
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

Result<> FlushOutput() {
  if (std::fflush(stdout) != 0) {
    return Fail(v1::REASON_INTERNAL, "cannot write to standard output: {}", ErrnoText(errno));
  }
  return {};
}

}  // namespace tensorlease::daemon
