// Doctor's steps. The diagnoses are the daemon's own, so a client's error reads the same.
#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>

#include "base/text.h"
#include "cli/connection.h"
#include "cli/terminal.h"
#include "config/config.h"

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

// Does what a client does: opens a session, leases, maps, and has the lease registered.
void CheckAsClient(Checklist& list, Connection& connection, const Config& config, bool gpu);

// Does what a daemon does when it starts, under names of its own, and leaves nothing behind.
void CheckAsDaemon(Checklist& list, const Config& config, bool gpu);

// The steps that the two share.

// Whether the daemon has found out all that CheckUpstream reports.
bool IsSettled(const v1::UpstreamStatus& upstream);
void CheckUpstream(Checklist& list, const v1::UpstreamStatus& upstream);
// Whether others can learn the names of the regions from Triton. `tls` says how to trust it.
void CheckRegionList(Checklist& list, const v1::UpstreamStatus& upstream, const TlsConfig& tls);
// `unused` is what the limit on host memory still allows.
void CheckFreeShm(Checklist& list, uint64_t unused);
// For when --gpu was not given. `problem` is why there are no GPU leases, if that is known.
void MentionGpu(Checklist& list, const std::string& problem);

}  // namespace tensorlease::daemon
