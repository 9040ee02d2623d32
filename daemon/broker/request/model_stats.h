// How often each model is asked, and where its requests' time goes.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>

#include "base/duration.h"
#include "base/result.h"

namespace tensorlease::daemon {

// Times since the start in coarse buckets, for metrics, and recent ones in fine buckets, for
// people.
class Latencies {
 public:
  void Add(Duration time);
  // The recent times become the earlier ones, and those are forgotten.
  void Age();
  uint64_t RecentCount() const;
  v1::Latency Report() const;

 private:
  static constexpr auto kBounds = std::to_array<uint64_t>(
      {10, 25, 50, 100, 250, 500, 1'000, 2'500, 5'000, 10'000, 25'000, 50'000, 100'000, 250'000,
       500'000, 1'000'000, 2'500'000, 10'000'000});
  // Eight for each doubling, up to about an hour.
  using FineBuckets = std::array<uint32_t, 256>;

  uint64_t Percentile(uint64_t percent) const;

  uint64_t total_us_ = 0;
  std::array<uint64_t, kBounds.size() + 1> coarse_ = {};
  FineBuckets recent_ = {};
  FineBuckets earlier_ = {};
};

class ModelStats {
 public:
  struct Sample {
    Duration in_daemon;
    Duration upstream;
    bool failed = false;
  };

  void Add(const std::string& model, const Sample& sample, TimePoint now);
  void Report(TimePoint now, v1::GetStatusResponse& status) const;

 private:
  struct Tally {
    void AgeTo(TimePoint now);

    uint64_t requests = 0;
    uint64_t failures = 0;
    Latencies in_daemon;
    Latencies upstream;
    TimePoint earlier_since;
    TimePoint recent_since;
  };

  std::map<std::string, Tally> models_;
};

}  // namespace tensorlease::daemon
