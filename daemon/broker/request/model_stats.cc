#include "broker/request/model_stats.h"

#include <algorithm>
#include <bit>

#include "base/log.h"
#include "base/text.h"

namespace tensorlease::daemon {
namespace {

constexpr Duration kPauseAfterWarning = std::chrono::seconds(10);
// By Ending.
constexpr std::array<const char*, kEndings> kEndingsInWords = {
    "answered", "refused", "shed", "timed out", "cancelled", "failed in the model", "lost Triton"};

// As in a floating-point number: a time's highest four bits, and how far they were shifted.
size_t FineBucketOf(uint64_t micros) {
  const size_t shift = std::bit_width(micros >> 4);
  return (8 * shift) + (micros >> shift);
}

uint64_t MiddleOfFineBucket(size_t bucket) {
  const size_t shift = std::max<size_t>(bucket / 8, 1) - 1;
  return (((2 * (bucket - (8 * shift))) + 1) << shift) / 2;
}

// A shutdown or an outage is logged once, and not for each request that it fails.
bool IsExplainedElsewhere(const Error& error) {
  return error.reason() == v1::REASON_SHUTTING_DOWN ||
         (error.reason() == v1::REASON_UPSTREAM_UNAVAILABLE &&
          error.outcome() == v1::OUTCOME_NOT_RUN);
}

[[gnu::cold]] Traffic::LastFailure FailureOf(const EndedRequest& request) {
  constexpr size_t kMostKeptBytes = 256;
  v1::FailedRequest failed;
  failed.set_reason(request.ending == Ending::kTimedOut ? v1::REASON_TIMEOUT
                                                        : request.error->reason());
  failed.set_message(Abridged(request.error->message(), kMostKeptBytes));
  failed.set_model(ValidUtf8(Abridged(request.model, kMostKeptBytes)));
  if (request.session != nullptr) {
    failed.set_session_id(Number(request.session->id));
    failed.set_session_name(request.session->name);
  }
  return {.time = request.ended, .uid = request.caller.uid, .request = std::move(failed)};
}

[[gnu::cold]] void LogEnding(Severity severity, const EndedRequest& request) {
  constexpr size_t kMostLoggedBytes = 1024;
  const Duration duration = request.ended - request.arrived;
  LogFields fields = {{"model", Abridged(request.model, kMostLoggedBytes)},
                      {"result", EndingName(request.ending)},
                      {"duration_us", static_cast<uint64_t>(duration.count())},
                      {"pid", uint64_t{request.caller.pid}},
                      {"uid", uint64_t{request.caller.uid}}};
  std::string who = fmt::format("pid {}", request.caller.pid);
  if (request.session != nullptr) {
    who = request.session->Describe();
    fields.push_back({"session_id", Number(request.session->id)});
    fields.push_back({"session", request.session->name});
  }
  std::string line = "request";
  if (!request.id.empty()) {
    line += " " + Quoted(request.id);
    fields.push_back({"request_id", Abridged(request.id, kMostLoggedBytes)});
  }
  line += fmt::format(" to model {} from {}: {} after {}", Quoted(request.model), who,
                      kEndingsInWords.at(static_cast<size_t>(request.ending)),
                      FormatDuration(duration));
  if (request.error != nullptr) {
    line += ": " + Abridged(request.error->message(), kMostLoggedBytes);
    fields.push_back({"reason", ReasonName(request.error->reason())});
  }
  LogWithFields(severity, line, fields);
}

}  // namespace

void Latencies::Add(Duration time, TimePoint now) {
  const uint64_t micros = std::max<int64_t>(time.count(), 1);
  total_us_ += micros;
  ++coarse_[std::ranges::upper_bound(kBounds, micros) - kBounds.begin()];
  fine_.Add(std::min(FineBucketOf(micros), kFineBuckets - 1), now);
}

double Latencies::Report(TimePoint now, v1::Latency& latency) const {
  latency.set_total_us(total_us_);
  uint64_t below = 0;
  for (size_t index = 0; index < kBounds.size(); ++index) {
    v1::LatencyBucket& bucket = *latency.add_buckets();
    bucket.set_below_us(kBounds[index]);
    below += coarse_[index];
    bucket.set_count(below);
  }
  uint64_t recent = 0;
  std::array<uint64_t, kFineBuckets> up_to = {};
  for (size_t bucket = 0; bucket < kFineBuckets; ++bucket) {
    recent += fine_.In(bucket, now);
    up_to[bucket] = recent;
  }
  const auto percentile = [&](uint64_t percent) {
    const uint64_t rank = ((recent * percent) + 99) / 100;
    return MiddleOfFineBucket(std::ranges::lower_bound(up_to, rank) - up_to.begin());
  };
  latency.set_p50_us(percentile(50));
  latency.set_p99_us(percentile(99));
  return fine_.PerSecond(recent, now);
}

void ModelTally::AddReply(Duration in_daemon, Duration upstream, bool failed, TimePoint now) {
  ++replies_;
  failures_ += failed ? 1 : 0;
  in_daemon_.Add(in_daemon, now);
  upstream_.Add(upstream, now);
}

void ModelTally::AddEnding(const EndedRequest& request) {
  const auto failure = IsFailure(request.ending) ? std::optional(FailureOf(request)) : std::nullopt;
  traffic_.Add(request.ending, request.ended, failure);
  if (request.session != nullptr) {
    request.session->traffic.Add(request.ending, request.ended, failure);
  }
  const bool warns =
      failure && !IsExplainedElsewhere(*request.error) && MayWarn(request.ending, request.ended);
  if (const Severity severity = warns ? Severity::kWarning : Severity::kDebug; IsLogged(severity)) {
    LogEnding(severity, request);
  }
}

bool ModelTally::MayWarn(Ending ending, TimePoint now) {
  LogPause& pause = log_pauses_.at(static_cast<size_t>(ending));
  if (now < pause.end || pause.left_out > 0) {
    ++pause.left_out;
    return false;
  }
  pause.end = now + kPauseAfterWarning;
  return true;
}

void ModelTally::SumUpLog(TimePoint now) {
  for (size_t index = 0; index < kEndings; ++index) {
    if (const auto [end, count] = log_pauses_[index]; count > 0 && now >= end) {
      log_pauses_[index] = {.end = now + kPauseAfterWarning};
      LogWithFields(
          Severity::kWarning,
          fmt::format("{} to {}: {}", Count(count, "more request"), ModelInWords(name_),
                      kEndingsInWords[index]),
          {{"model", name_}, {"result", EndingName(static_cast<Ending>(index))}, {"count", count}});
    }
  }
}

v1::ModelStatus ModelTally::Report(const Caller& caller, TimePoint now) const {
  v1::ModelStatus model;
  model.set_name(name_);
  model.set_requests(replies_);
  model.set_failures(failures_);
  in_daemon_.Report(now, *model.mutable_daemon_time());
  model.set_requests_per_second(upstream_.Report(now, *model.mutable_upstream_time()));
  *model.mutable_traffic() = traffic_.Report(caller, now);
  return model;
}

ModelTally& ModelStats::Of(const std::string& model, bool exists) {
  constexpr size_t kMostModels = 256;
  if (const auto known = models_.find(model); known != models_.end()) {
    return known->second;
  }
  const std::string name = exists && models_.size() - models_.count("") < kMostModels ? model : "";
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

std::string ModelInWords(const std::string& name) {
  return name.empty() ? "unknown or further models" : "model " + Quoted(name);
}

}  // namespace tensorlease::daemon
