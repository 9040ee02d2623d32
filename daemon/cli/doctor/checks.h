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
#include "memory/host_memory.h"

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
  bool Require(std::string_view step, const auto& result) {
    if (!result) {
      Fault(step, result.error().message());
    }
    return result.has_value();
  }
  // The same, and a good result passes with this text.
  bool Require(std::string_view step, const auto& result, std::string_view text) {
    if (result) {
      Pass(step, text);
    }
    return Require(step, result);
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

// Whether the daemon has found out all that CheckUpstream reports.
bool IsSettled(const v1::UpstreamStatus& upstream);
// Also tries whether others can learn the regions' names from Triton. `tls` says how to trust it.
void CheckUpstream(Checklist& list, const v1::UpstreamStatus& upstream, const TlsConfig& tls);

// `unused` is what the limit on host memory still allows.
inline void CheckFreeShm(Checklist& list, uint64_t unused) {
  if (const auto free = FreeShmBytes(); free && *free < unused) {
    list.Note("memory", fmt::format("{} has only {} free, though the limit allows {} more. Look "
                                    "for what else fills it",
                                    kShmDirectory, FormatBytes(*free), FormatBytes(unused)));
  }
}

// For when --gpu was not given. `problem` is why there are no GPU leases, if that is known.
inline void MentionGpu(Checklist& list, const std::string& problem) {
  list.Note("gpu", problem.empty() ? "not tried: --gpu does" : "host memory only: " + problem);
}

}  // namespace tensorlease::daemon
