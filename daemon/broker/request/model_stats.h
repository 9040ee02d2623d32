// How each model's requests end, and where their time goes.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "base/duration.h"
#include "base/log.h"
#include "base/result.h"
#include "broker/request/request_log.h"
#include "broker/traffic.h"

namespace tensorlease::daemon {

// Times since the start in coarse buckets, for metrics, and recent ones in fine buckets, for
// people.
class Latencies {
 public:
  void Add(Duration time);
  // Discards the earlier times, and moves the recent times into their place.
  void Age();
  uint64_t RecentCount() const;
  v1::Latency Report() const;

 private:
  static constexpr auto kBounds = std::to_array<uint64_t>(
      {10, 25, 50, 100, 250, 500, 1'000, 2'500, 5'000, 10'000, 25'000, 50'000, 100'000, 250'000,
       500'000, 1'000'000, 2'500'000, 10'000'000});
  // Eight for each doubling, up to about four hours.
  using FineBuckets = std::array<uint32_t, 256>;

  uint64_t Percentile(uint64_t percent) const;

  uint64_t total_us_ = 0;
  std::array<uint64_t, kBounds.size() + 1> coarse_ = {};
  FineBuckets recent_ = {};
  FineBuckets earlier_ = {};
};

class ModelTally {
 public:
  struct Sample {
    Duration in_daemon;
    Duration upstream;
    bool failed = false;
  };

  explicit ModelTally(std::string name) : name_(std::move(name)) {}

  // For a request that the upstream has replied to, whether or not its caller still waits.
  void AddReply(const Sample& sample, TimePoint now);
  // For every request, once. It counts for the session too.
  void AddEnding(const EndedRequest& request);

  const std::string& Name() const { return name_; }
  bool HasAnsweredSince(TimePoint time) const { return traffic_.HasAnsweredSince(time); }
  void SumUpLog(TimePoint now) { log_.SumUp(name_, now); }
  v1::ModelStatus Report(const Caller& caller, TimePoint now) const;

 private:
  [[gnu::cold]] void AddError(const EndedRequest& request);
  void AgeTo(TimePoint now);

  std::string name_;
  Traffic traffic_;
  uint64_t replies_ = 0;
  uint64_t failures_ = 0;
  Periods periods_;
  Latencies in_daemon_;
  Latencies upstream_;
  RequestLog log_;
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

}  // namespace tensorlease::daemon
