// What the log says of one model's requests: a line for each at `debug`, and failures as warnings.
// After a warning, like failures are only counted for a while, and then summed up in one line.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/log.h"
#include "broker/session/session.h"
#include "broker/traffic.h"

namespace tensorlease::daemon {

struct EndedRequest {
  // As the caller gave them.
  std::string_view model;
  std::string_view id;
  const Caller& caller;
  // Null if it has none.
  Session* session = nullptr;
  TimePoint arrived;
  TimePoint ended;
  Ending ending = Ending::kAnswered;
  // Null if it was answered.
  const Error* error = nullptr;
};

// "model 'detector'". The empty name is that of all which have no figures of their own.
std::string ModelInWords(const std::string& name);

class RequestLog {
 public:
  void Write(const EndedRequest& request);
  // Writes the sums that are due.
  void SumUp(const std::string& model, TimePoint now);

 private:
  struct Pause {
    TimePoint end = TimePoint::min();
    uint64_t left_out = 0;
  };

  Severity SeverityOf(const EndedRequest& request);

  std::array<Pause, kEndings> pauses_;
};

}  // namespace tensorlease::daemon
