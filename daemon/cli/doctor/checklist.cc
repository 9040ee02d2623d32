#include "cli/doctor/checklist.h"

#include <cstdio>

#include "base/text.h"
#include "cli/terminal.h"

namespace tensorlease::daemon {
namespace {

void PrintStep(std::string_view mark, Colour colour, std::string_view step, std::string_view text) {
  const std::string line = fmt::format("{:4}  {:12}  {}\n", mark, step, Printable(text));
  fmt::print("{}", Highlighted(line, colour));
  std::fflush(stdout);
}

}  // namespace

void Checklist::Pass(std::string_view step, std::string_view text) {
  PrintStep("ok", Colour::kGreen, step, text);
}

void Checklist::Note(std::string_view step, std::string_view text) {
  PrintStep("note", Colour::kYellow, step, text);
}

void Checklist::Fault(std::string_view step, std::string_view cause_and_fix) {
  ++faults_;
  PrintStep("FAIL", Colour::kRed, step, cause_and_fix);
}

}  // namespace tensorlease::daemon
