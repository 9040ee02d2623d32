// Standard output: tables, and what the commands do differently when it is a terminal.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace tensorlease::daemon {

enum class Colour : uint8_t { kRed = 31, kGreen = 32, kYellow = 33 };

// Of the environment. Empty if it is not set.
std::string Variable(const char* name);

// Whether standard output is a terminal that knows escape sequences.
bool OnTerminal();

// The text with its first word in colour, on a terminal and unless NO_COLOR is set.
std::string Highlighted(std::string_view text, Colour colour);

// What replaces the terminal's content with as much of `screen` as fits.
std::string Redrawn(std::string_view screen);

using Cells = std::vector<std::string>;

// In columns that line up, without those that are empty. Cells may hold anyone's text: they are
// made printable.
std::string FormatTable(std::vector<Cells> rows);

// Fails if standard output does not take what was printed: a full disk, or a reader that left.
Result<> FlushOutput();

}  // namespace tensorlease::daemon
