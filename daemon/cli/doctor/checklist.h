#pragma once

#include <cstdio>
#include <string_view>

#include "base/result.h"
#include "base/text.h"
#include "cli/terminal.h"

namespace tensorlease::daemon {

// Prints the outcome of each of doctor's steps as soon as it is known, since the next may hang.
class Checklist {
 public:
  void Pass(std::string_view step, std::string_view text) {
    Print("ok", Colour::kGreen, step, text);
  }
  // Worth knowing, but no fault.
  void Note(std::string_view step, std::string_view text) {
    Print("note", Colour::kYellow, step, text);
  }
  void Fault(std::string_view step, std::string_view cause_and_fix) {
    ++faults_;
    Print("FAIL", Colour::kRed, step, cause_and_fix);
  }

  // Records a failed result as a fault, and returns whether the result is good.
  template <typename T>
  bool Require(std::string_view step, const Result<T>& result) {
    if (!result) {
      Fault(step, result.error().message());
    }
    return result.has_value();
  }

  int Faults() const { return faults_; }

 private:
  static void Print(const char* mark, Colour colour, std::string_view step, std::string_view text) {
    const std::string line = fmt::format("{:4}  {:12}  {}\n", mark, step, Printable(text));
    fmt::print("{}", Highlighted(line, colour));
    std::fflush(stdout);
  }

  int faults_ = 0;
};

}  // namespace tensorlease::daemon
