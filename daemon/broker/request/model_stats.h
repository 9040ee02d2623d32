// How each model's requests end, and where their time goes.
//
// The log has a line for each request at `debug`, and failures as warnings. After a warning, like
// failures are only counted for a while, and then summed up in one line.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "broker/session/session.h"
#include "broker/traffic.h"

namespace tensorlease::daemon {

// Times since the start in coarse buckets, for metrics, and recent ones in fine buckets, for
// people.
class Latencies {
 public:
  void Add(Duration time, TimePoint now);
  // Returns the recent number for each second.
  double Report(TimePoint now, v1::Latency& latency) const;

 private:
  static constexpr auto kBounds = std::to_array<uint64_t>(
      {10, 25, 50, 100, 250, 500, 1'000, 2'500, 5'000, 10'000, 25'000, 50'000, 100'000, 250'000,
       500'000, 1'000'000, 2'500'000, 10'000'000});
  // Eight for each doubling, up to about four hours.
  static constexpr size_t kFineBuckets = 256;

  uint64_t total_us_ = 0;
  std::array<uint64_t, kBounds.size() + 1> coarse_ = {};
  RecentCounts<kFineBuckets> fine_;
};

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

class ModelTally {
 public:
  explicit ModelTally(std::string name) : name_(std::move(name)) {}

  // For a request that the upstream has replied to, whether or not its caller still waits.
  void AddReply(Duration in_daemon, Duration upstream, bool failed, TimePoint now);
  // For every request, once. It counts for the session too.
  void AddEnding(const EndedRequest& request);

  const std::string& Name() const { return name_; }
  bool HasAnsweredSince(TimePoint time) const { return traffic_.HasAnsweredSince(time); }
  // Logs the sums that are due.
  void SumUpLog(TimePoint now);
  v1::ModelStatus Report(const Caller& caller, TimePoint now) const;

 private:
  struct LogPause {
    TimePoint end = TimePoint::min();
    uint64_t left_out = 0;
  };

  bool MayWarn(Ending ending, TimePoint now);

  std::string name_;
  Traffic traffic_;
  uint64_t replies_ = 0;
  uint64_t failures_ = 0;
  Latencies in_daemon_;
  Latencies upstream_;
  std::array<LogPause, kEndings> log_pauses_;
};

class ModelStats {
 public:
  // Returns the model's own entry, if it has one, or if the model exists and there is room. Other
  // names share the entry with the empty name, since callers can make up any number of them. The
  // entry lives as long as this object.
  ModelTally& Of(const std::string& model, bool exists);

  void SumUpLog(TimePoint now);
  void Report(const Caller& caller, TimePoint now, v1::GetStatusResponse& status) const;

 private:
  std::map<std::string, ModelTally> models_;
};

// "model 'detector'". The empty name is that of all which have no figures of their own.
std::string ModelInWords(const std::string& name);

}  // namespace tensorlease::daemon
