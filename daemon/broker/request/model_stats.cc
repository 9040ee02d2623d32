#include "broker/request/model_stats.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

constexpr size_t kMostModels = 256;

// As in a floating-point number: a time's highest four bits, and how far they were shifted.
size_t FineBucketOf(uint64_t micros) {
  const size_t shift = std::bit_width(micros >> 4);
  return (8 * shift) + (micros >> shift);
}

uint64_t MiddleOfFineBucket(size_t bucket) {
  const size_t shift = std::max<size_t>(bucket / 8, 1) - 1;
  return (((2 * (bucket - (8 * shift))) + 1) << shift) / 2;
}

}  // namespace

void Latencies::Add(Duration time) {
  const uint64_t micros = std::max<int64_t>(time.count(), 1);
  total_us_ += micros;
  ++coarse_[std::ranges::upper_bound(kBounds, micros) - kBounds.begin()];
  ++recent_[std::min(FineBucketOf(micros), recent_.size() - 1)];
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
      return MiddleOfFineBucket(bucket);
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

void ModelTally::AgeTo(TimePoint now) {
  for (int begun = periods_.AdvanceTo(now); begun > 0; --begun) {
    in_daemon_.Age();
    upstream_.Age();
  }
}

void ModelTally::AddReply(const Sample& sample, TimePoint now) {
  AgeTo(now);
  ++replies_;
  failures_ += sample.failed ? 1 : 0;
  in_daemon_.Add(sample.in_daemon);
  upstream_.Add(sample.upstream);
}

void ModelTally::AddEnding(const EndedRequest& request) {
  if (request.error != nullptr) {
    AddError(request);
    return;
  }
  traffic_.AddAnswer(request.ended);
  if (request.session != nullptr) {
    request.session->traffic.AddAnswer(request.ended);
  }
  if (IsLogged(Severity::kDebug)) {
    log_.Write(request);
  }
}

void ModelTally::AddError(const EndedRequest& request) {
  constexpr size_t kMostKeptBytes = 256;
  const auto failure = std::make_shared<Traffic::LastFailure>();
  failure->time = request.ended;
  failure->uid = request.caller.uid;
  failure->request.set_reason(request.ending == Ending::kTimedOut ? v1::REASON_TIMEOUT
                                                                  : request.error->reason());
  failure->request.set_message(Abridged(request.error->message(), kMostKeptBytes));
  failure->request.set_model(ValidUtf8(Abridged(request.model, kMostKeptBytes)));
  if (request.session != nullptr) {
    failure->request.set_session_id(Number(request.session->id));
    failure->request.set_session_name(request.session->name);
    request.session->traffic.AddError(request.ending, failure);
  }
  traffic_.AddError(request.ending, failure);
  log_.Write(request);
}

v1::ModelStatus ModelTally::Report(const Caller& caller, TimePoint now) const {
  ModelTally aged = *this;
  aged.AgeTo(now);
  v1::ModelStatus model;
  model.set_name(name_);
  model.set_requests(replies_);
  model.set_failures(failures_);
  model.set_requests_per_second(aged.periods_.RecentRate(aged.upstream_.RecentCount(), now));
  *model.mutable_daemon_time() = aged.in_daemon_.Report();
  *model.mutable_upstream_time() = aged.upstream_.Report();
  *model.mutable_traffic() = traffic_.Report(caller, now);
  return model;
}

ModelTally& ModelStats::Of(const std::string& model, bool exists) {
  const size_t named = models_.size() - models_.count("");
  const std::string name = models_.contains(model) || (exists && named < kMostModels) ? model : "";
  return models_.try_emplace(name, name).first->second;
}

void ModelStats::SumUpLog(TimePoint now) {
  for (auto& [name, tally] : models_) {
    tally.SumUpLog(now);
  }
}

void ModelStats::Report(const Caller& caller, TimePoint now, v1::GetStatusResponse& status) const {
  for (const auto& [name, tally] : models_) {
    *status.add_models() = tally.Report(caller, now);
  }
}

}  // namespace tensorlease::daemon
