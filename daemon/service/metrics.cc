#include "service/metrics.h"

#include <deque>
#include <limits>
#include <string>

namespace tensorlease::daemon {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricType;
using Labels = std::vector<ClientMetric::Label>;

double Seconds(uint64_t micros) {
  return static_cast<double>(micros) / 1e6;
}

// The samples of one metric.
class Family {
 public:
  Family(const std::string& name, const std::string& help, MetricType type)
      : family_{.name = "tensorlease_" + name, .help = help, .type = type} {}

  template <typename Number>
  void Add(Number value, const Labels& labels = {}) {
    const auto number = static_cast<double>(value);
    family_.metric.push_back({.label = labels, .counter = {number}, .gauge = {number}});
  }

  void AddLatency(const v1::Latency& latency, uint64_t count, const Labels& labels) {
    ClientMetric::Histogram histogram = {.sample_count = count,
                                         .sample_sum = Seconds(latency.total_us())};
    for (const v1::LatencyBucket& bucket : latency.buckets()) {
      histogram.bucket.push_back({bucket.count(), Seconds(bucket.below_us())});
    }
    histogram.bucket.push_back({count, std::numeric_limits<double>::infinity()});
    family_.metric.push_back({.label = labels, .histogram = std::move(histogram)});
  }

  prometheus::MetricFamily Take() { return std::move(family_); }

 private:
  prometheus::MetricFamily family_;
};

class Page {
 public:
  Family& Gauge(const std::string& name, const std::string& help) {
    return families_.emplace_back(name, help, MetricType::Gauge);
  }
  Family& Counter(const std::string& name, const std::string& help) {
    return families_.emplace_back(name, help, MetricType::Counter);
  }
  Family& Histogram(const std::string& name, const std::string& help) {
    return families_.emplace_back(name, help, MetricType::Histogram);
  }

  std::vector<prometheus::MetricFamily> Take() {
    std::vector<prometheus::MetricFamily> all;
    all.reserve(families_.size());
    for (Family& family : families_) {
      all.push_back(family.Take());
    }
    return all;
  }

 private:
  // Its elements stay in place as it grows.
  std::deque<Family> families_;
};

void AddDaemon(const v1::GetStatusResponse& status, Page& page) {
  page.Gauge("build_info", "Always 1, with the daemon's version.")
      .Add(1, {{"version", status.version()}});
  page.Gauge("uptime_seconds", "Time since the daemon started.")
      .Add(Seconds(status.uptime_ms() * 1000));
  page.Gauge("warnings", "Faults of the daemon's set-up, such as a reload that failed.")
      .Add(status.warnings_size());
  page.Gauge("sessions", "Sessions of all users.").Add(status.session_count());
  page.Gauge("leases", "Leases of all users.").Add(status.lease_count());
}

void AddUpstream(const v1::UpstreamStatus& upstream, Page& page) {
  page.Gauge("upstream_ready", "1 if Triton answers.").Add(upstream.ready());
  page.Gauge("upstream_problem", "1 if Triton is down, refuses shared memory or is too old.")
      .Add(!upstream.problem().empty());
  page.Gauge("upstream_http_in_use", "1 if plain inference goes over HTTP.")
      .Add(upstream.http_in_use());
  page.Gauge("upstream_copying", "1 if tensors are copied to Triton, for want of shared memory.")
      .Add(!upstream.copying_reason().empty());
}

void AddCounters(const v1::Counters& counters, Page& page) {
  Family& sent = page.Counter("upstream_requests_total", "Inference requests sent to Triton.");
  sent.Add(counters.grpc_requests(), {{"route", "grpc"}});
  sent.Add(counters.http_requests(), {{"route", "http"}});
  sent.Add(counters.stream_requests(), {{"route", "stream"}});
  page.Counter("shed_requests_total", "Requests that expired in a queue, or found it full.")
      .Add(counters.shed_requests());
  page.Counter("registrations_total", "Registrations of leases sent to Triton.")
      .Add(counters.registrations());
  page.Counter("copied_bytes_total", "Bytes of leases copied to or from Triton.")
      .Add(counters.copied_bytes());
}

void AddMemory(const v1::GetStatusResponse& status, Page& page) {
  Family& limit = page.Gauge("memory_limit_bytes", "The most that may be leased.");
  Family& leased = page.Gauge("memory_leased_bytes", "Memory that clients hold.");
  Family& draining = page.Gauge("memory_draining_bytes", "Memory given up but not yet freed.");
  Family& waiting = page.Gauge("waiting_leases", "Leases that are waiting for room.");
  Family& refused = page.Counter("refused_leases_total", "Leases refused for want of room.");
  for (const v1::MemoryStatus& memory : status.memory()) {
    const Labels labels = {{"memory", memory.name()}};
    if (memory.limit_bytes() > 0) {
      limit.Add(memory.limit_bytes(), labels);
    }
    leased.Add(memory.leased_bytes(), labels);
    draining.Add(memory.draining_bytes(), labels);
    waiting.Add(memory.waiting(), labels);
    refused.Add(memory.refused(), labels);
  }
}

void AddModels(const v1::GetStatusResponse& status, Page& page) {
  Family& requests = page.Counter("model_requests_total", "Requests that Triton has answered.");
  Family& failures = page.Counter("model_failures_total", "Answered requests that failed.");
  Family& ours = page.Histogram("model_daemon_seconds", "A request's time in the daemon.");
  Family& theirs = page.Histogram("model_upstream_seconds", "A request's time in Triton.");
  for (const v1::ModelStatus& model : status.models()) {
    const Labels labels = {{"model", model.name()}};
    requests.Add(model.requests(), labels);
    failures.Add(model.failures(), labels);
    ours.AddLatency(model.daemon_time(), model.requests(), labels);
    theirs.AddLatency(model.upstream_time(), model.requests(), labels);
  }
}

}  // namespace

std::vector<prometheus::MetricFamily> MetricsOf(const v1::GetStatusResponse& status) {
  Page page;
  AddDaemon(status, page);
  AddUpstream(status.upstream(), page);
  AddCounters(status.counters(), page);
  AddMemory(status, page);
  AddModels(status, page);
  return page.Take();
}

}  // namespace tensorlease::daemon
