#include "service/metrics.h"

#include <limits>
#include <string>

namespace tensorlease::daemon {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;
using Labels = std::vector<ClientMetric::Label>;

double Seconds(uint64_t micros) {
  return static_cast<double>(micros) / 1e6;
}

// It serves a counter and a gauge alike.
ClientMetric Sample(auto value, const Labels& labels = {}) {
  const auto number = static_cast<double>(value);
  return {.label = labels, .counter = {number}, .gauge = {number}};
}

ClientMetric LatencySample(const v1::Latency& latency, uint64_t count, const Labels& labels) {
  ClientMetric::Histogram histogram = {.sample_count = count,
                                       .sample_sum = Seconds(latency.total_us())};
  for (const v1::LatencyBucket& bucket : latency.buckets()) {
    histogram.bucket.push_back({bucket.count(), Seconds(bucket.below_us())});
  }
  histogram.bucket.push_back({count, std::numeric_limits<double>::infinity()});
  return {.label = labels, .histogram = std::move(histogram)};
}

}  // namespace

std::vector<MetricFamily> MetricsOf(const v1::GetStatusResponse& status) {
  std::vector<ClientMetric> limit, leased, draining, waiting, refused;
  for (const v1::MemoryStatus& memory : status.memory()) {
    const Labels labels = {{"memory", memory.name()}};
    if (memory.limit_bytes() > 0) {
      limit.push_back(Sample(memory.limit_bytes(), labels));
    }
    leased.push_back(Sample(memory.leased_bytes(), labels));
    draining.push_back(Sample(memory.draining_bytes(), labels));
    waiting.push_back(Sample(memory.waiting(), labels));
    refused.push_back(Sample(memory.refused(), labels));
  }
  std::vector<ClientMetric> requests, failures, ours, theirs;
  for (const v1::ModelStatus& model : status.models()) {
    const Labels labels = {{"model", model.name()}};
    requests.push_back(Sample(model.requests(), labels));
    failures.push_back(Sample(model.failures(), labels));
    ours.push_back(LatencySample(model.daemon_time(), model.requests(), labels));
    theirs.push_back(LatencySample(model.upstream_time(), model.requests(), labels));
  }
  const v1::UpstreamStatus& upstream = status.upstream();
  const v1::Counters& counters = status.counters();
  using enum prometheus::MetricType;
  std::vector<MetricFamily> families;
  const auto add = [&](prometheus::MetricType type, const std::string& name, const char* help,
                       const std::vector<ClientMetric>& samples) {
    families.push_back({"tensorlease_" + name, help, type, samples});
  };
  add(Gauge, "build_info", "Always 1, with the daemon's version.",
      {Sample(1, {{"version", status.version()}})});
  add(Gauge, "uptime_seconds", "Time since the daemon started.",
      {Sample(Seconds(status.uptime_ms() * 1000))});
  add(Gauge, "warnings", "Faults of the daemon's set-up, such as a reload that failed.",
      {Sample(status.warnings_size())});
  add(Gauge, "sessions", "Sessions of all users.", {Sample(status.session_count())});
  add(Gauge, "leases", "Leases of all users.", {Sample(status.lease_count())});
  add(Gauge, "upstream_ready", "1 if Triton answers.", {Sample(upstream.ready())});
  add(Gauge, "upstream_problem", "1 if Triton is down, refuses shared memory or is too old.",
      {Sample(!upstream.problem().empty())});
  add(Gauge, "upstream_http_in_use", "1 if plain inference goes over HTTP.",
      {Sample(upstream.http_in_use())});
  add(Gauge, "upstream_copying", "1 if tensors are copied to Triton, for want of shared memory.",
      {Sample(!upstream.copying_reason().empty())});
  add(Counter, "upstream_requests_total", "Inference requests sent to Triton.",
      {Sample(counters.grpc_requests(), {{"route", "grpc"}}),
       Sample(counters.http_requests(), {{"route", "http"}}),
       Sample(counters.stream_requests(), {{"route", "stream"}})});
  add(Counter, "shed_requests_total", "Requests that expired in a queue, or found it full.",
      {Sample(counters.shed_requests())});
  add(Counter, "registrations_total", "Registrations of leases sent to Triton.",
      {Sample(counters.registrations())});
  add(Counter, "copied_bytes_total", "Bytes of leases copied to or from Triton.",
      {Sample(counters.copied_bytes())});
  add(Gauge, "memory_limit_bytes", "The most that may be leased.", limit);
  add(Gauge, "memory_leased_bytes", "Memory that clients hold.", leased);
  add(Gauge, "memory_draining_bytes", "Memory given up but not yet freed.", draining);
  add(Gauge, "waiting_leases", "Leases that are waiting for room.", waiting);
  add(Counter, "refused_leases_total", "Leases refused for want of room.", refused);
  add(Counter, "model_requests_total", "Requests that Triton has answered.", requests);
  add(Counter, "model_failures_total", "Answered requests that failed.", failures);
  add(Histogram, "model_daemon_seconds", "A request's time in the daemon.", ours);
  add(Histogram, "model_upstream_seconds", "A request's time in Triton.", theirs);
  return families;
}

}  // namespace tensorlease::daemon
