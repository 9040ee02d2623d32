#pragma once

#include <string>
#include <string_view>

#include "base/result.h"

namespace tensorlease::daemon {

// Prints the outcome of each of doctor's steps as soon as it is known, since the next may hang.
class Checklist {
 public:
  void Pass(std::string_view step, std::string_view text);
  // Worth knowing, but no fault.
  void Note(std::string_view step, std::string_view text);
  void Fault(std::string_view step, std::string_view cause_and_fix);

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
  int faults_ = 0;
};

}  // namespace tensorlease::daemon
