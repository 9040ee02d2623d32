#include "broker/request/model_stats.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace tensorlease::daemon {
namespace {

constexpr double kBucketsPerDoubling = 8;
constexpr Duration kWindow = std::chrono::seconds(10);
constexpr size_t kMostModels = 256;

}  // namespace

void Latencies::Add(Duration time) {
  const uint64_t micros = std::max<int64_t>(time.count(), 1);
  total_us_ += micros;
  ++coarse_.at(std::ranges::upper_bound(kBounds, micros) - kBounds.begin());
  const auto fine = static_cast<size_t>(std::log2(micros) * kBucketsPerDoubling);
  ++recent_.at(std::min(fine, recent_.size() - 1));
}

void Latencies::Age() {
  earlier_ = std::exchange(recent_, {});
}

uint64_t Latencies::RecentCount() const {
  return std::reduce(recent_.begin(), recent_.end(), uint64_t{0}) +
         std::reduce(earlier_.begin(), earlier_.end(), uint64_t{0});
}

uint64_t Latencies::Percentile(uint64_t percent) const {
  const uint64_t count = RecentCount();
  uint64_t seen = 0;
  for (size_t bucket = 0; bucket < recent_.size() && count > 0; ++bucket) {
    seen += recent_[bucket] + earlier_[bucket];
    if (seen * 100 >= count * percent) {
      const double middle = static_cast<double>(bucket) + 0.5;
      return std::llround(std::exp2(middle / kBucketsPerDoubling));
    }
  }
  return 0;
}

v1::Latency Latencies::Report() const {
  v1::Latency latency;
  latency.set_p50_us(Percentile(50));
  latency.set_p99_us(Percentile(99));
  latency.set_total_us(total_us_);
  uint64_t below = 0;
  for (size_t index = 0; index < kBounds.size(); ++index) {
    below += coarse_[index];
    v1::LatencyBucket& bucket = *latency.add_buckets();
    bucket.set_below_us(kBounds[index]);
    bucket.set_count(below);
  }
  return latency;
}

void ModelStats::Tally::AgeTo(TimePoint now) {
  const int64_t windows = (now - recent_since) / kWindow;
  if (windows == 0) {
    return;
  }
  for (int64_t aged = 0; aged < std::min<int64_t>(windows, 2); ++aged) {
    in_daemon.Age();
    upstream.Age();
  }
  recent_since += windows * kWindow;
  earlier_since = recent_since - kWindow;
}

void ModelStats::Add(const std::string& model, const Sample& sample, TimePoint now) {
  auto entry = models_.find(model);
  if (entry == models_.end()) {
    const Tally fresh = {.earlier_since = now, .recent_since = now};
    entry = models_.try_emplace(models_.size() < kMostModels ? model : "", fresh).first;
  }
  Tally& tally = entry->second;
  tally.AgeTo(now);
  ++tally.requests;
  tally.failures += sample.failed ? 1 : 0;
  tally.in_daemon.Add(sample.in_daemon);
  tally.upstream.Add(sample.upstream);
}

void ModelStats::Report(TimePoint now, v1::GetStatusResponse& status) const {
  for (const auto& [name, kept] : models_) {
    Tally tally = kept;
    tally.AgeTo(now);
    const double seconds = std::chrono::duration<double>(now - tally.earlier_since).count();
    v1::ModelStatus& model = *status.add_models();
    model.set_name(name);
    model.set_requests(tally.requests);
    model.set_failures(tally.failures);
    // A model's very first request is no rate of thousands a second.
    model.set_requests_per_second(static_cast<double>(tally.upstream.RecentCount()) /
                                  std::max(seconds, 1.0));
    *model.mutable_daemon_time() = tally.in_daemon.Report();
    *model.mutable_upstream_time() = tally.upstream.Report();
  }
}

}  // namespace tensorlease::daemon
