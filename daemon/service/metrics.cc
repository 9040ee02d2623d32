#include "service/metrics.h"

#include <absl/strings/str_replace.h>
#include <fmt/format.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <list>
#include <string_view>

#include "api/transport/listener.h"
#include "broker/request/model_stats.h"
#include "upstream/endpoint.h"

namespace tensorlease::daemon {
namespace {

double Seconds(uint64_t micros) {
  return static_cast<double>(micros) / 1e6;
}

std::string Label(std::string_view name, const std::string& value) {
  return fmt::format("{}=\"{}\"", name,
                     absl::StrReplaceAll(value, {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}}));
}

struct Exposition {
  // By Prometheus's convention, only a counter's name ends in "_total".
  void Begin(std::string_view name, const char* help, const char* type = "gauge") {
    family = fmt::format("tensorlease_{}", name);
    text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", family, help,
                        name.ends_with("_total") ? "counter" : type);
  }

  void Sample(double value, const std::string& labels = "", std::string_view suffix = "") {
    text +=
        fmt::format("{}{}{} {}\n", family, suffix, labels.empty() ? "" : "{" + labels + "}", value);
  }

  void One(const char* name, const char* help, double value) {
    Begin(name, help);
    Sample(value);
  }

  // Gives a function like One, that adds a sample for each of the rows.
  auto ForEach(const char* label, const auto& rows) {
    return [this, label, &rows](const char* name, const char* help, auto value) {
      Begin(name, help);
      for (const auto& row : rows) {
        Sample(std::invoke(value, row), Label(label, row.name()));
      }
    };
  }

  std::string family;
  std::string text;
};

void AddUpstreamMetrics(const v1::GetStatusResponse& status, Exposition& out) {
  const v1::UpstreamStatus& upstream = status.upstream();
  const v1::Counters& counters = status.counters();
  out.One("upstream_ready", "1 if Triton answers.", upstream.ready());
  out.One("upstream_models_ready", "1 if Triton answers, and says that it is ready.",
          upstream.ready() && upstream.readiness_problem().empty());
  out.One("upstream_problem", "1 if Triton is down, refuses shared memory or is too old.",
          !upstream.problem().empty());
  out.One("upstream_http_in_use", "1 if plain inference goes over HTTP.", upstream.http_in_use());
  out.One("upstream_copying", "1 if tensors are copied to Triton because it cannot share memory.",
          !upstream.copying_reason().empty());
  out.Begin("upstream_requests_total", "Inference requests sent to Triton.");
  out.Sample(counters.grpc_requests(), Label("route", "grpc"));
  out.Sample(counters.http_requests(), Label("route", "http"));
  out.Sample(counters.stream_requests(), Label("route", "stream"));
  out.One("shed_requests_total", "Requests that expired in a queue, or found it full.",
          counters.shed_requests());
  out.One("registrations_total", "Registrations of leases sent to Triton.",
          counters.registrations());
  out.One("copied_bytes_total", "Bytes of leases copied to or from Triton.",
          counters.copied_bytes());
}

void AddMemoryMetrics(const v1::GetStatusResponse& status, Exposition& out) {
  using Row = v1::MemoryStatus;
  out.Begin("memory_limit_bytes", "The most that may be leased.");
  for (const Row& memory : status.memory()) {
    if (memory.limit_bytes() > 0) {
      out.Sample(memory.limit_bytes(), Label("memory", memory.name()));
    }
  }
  const auto each = out.ForEach("memory", status.memory());
  each("memory_leased_bytes", "Memory that clients hold.", &Row::leased_bytes);
  each("memory_draining_bytes", "Memory given up but not yet freed.", &Row::draining_bytes);
  each("waiting_leases", "Leases that are waiting for room.", &Row::waiting);
  each("refused_leases_total", "Leases refused because memory was full.", &Row::refused);
}

void AddHistogram(const v1::GetStatusResponse& status, const char* name, const char* help,
                  auto latency_of, Exposition& out) {
  out.Begin(name, help, "histogram");
  for (const v1::ModelStatus& model : status.models()) {
    const v1::Latency& latency = std::invoke(latency_of, model);
    const std::string label = Label("model", model.name());
    out.Sample(model.requests(), label, "_count");
    out.Sample(Seconds(latency.total_us()), label, "_sum");
    for (const v1::LatencyBucket& bucket : latency.buckets()) {
      const std::string bound = fmt::format("{}", Seconds(bucket.below_us()));
      out.Sample(bucket.count(), label + "," + Label("le", bound), "_bucket");
    }
    out.Sample(model.requests(), label + "," + Label("le", "+Inf"), "_bucket");
  }
}

void AddModelMetrics(const v1::GetStatusResponse& status, Exposition& out) {
  using Row = v1::ModelStatus;
  out.Begin("requests_total", "Inference requests, by how they ended for their callers.");
  for (const Row& model : status.models()) {
    const v1::RequestCounts& counts = model.traffic().total();
    for (int index = 0; index < counts.GetDescriptor()->field_count(); ++index) {
      const auto* result = counts.GetDescriptor()->field(index);
      out.Sample(counts.GetReflection()->GetUInt64(counts, result),
                 Label("model", model.name()) + "," + Label("result", result->name()));
    }
  }
  const auto each = out.ForEach("model", status.models());
  each("requests_in_flight", "Requests that have not settled.",
       [](const Row& model) { return model.traffic().in_flight(); });
  each("oldest_request_seconds", "The age of the oldest request in flight.",
       [](const Row& model) { return Seconds(model.traffic().oldest_ms() * 1000); });
  each("stuck_requests", "Requests on which Triton has been silent for stuck_after.",
       [](const Row& model) { return model.traffic().stuck(); });
  each("model_requests_total", "Requests that Triton has answered.", &Row::requests);
  each("model_failures_total", "Those that failed while their caller waited.", &Row::failures);
  AddHistogram(status, "model_daemon_seconds", "A request's time in the daemon.", &Row::daemon_time,
               out);
  AddHistogram(status, "model_upstream_seconds", "A request's time in Triton.", &Row::upstream_time,
               out);
}

// What Prometheus is told, in its text format.
std::string MetricsOf(v1::GetStatusResponse status) {
  // Prometheus sees no rise in a series that starts above 0.
  if (std::ranges::count(status.models(), "", &v1::ModelStatus::name) == 0) {
    *status.add_models() = ModelTally("").Report({}, {});
  }
  Exposition out;
  out.Begin("build_info", "Always 1, with the daemon's version.");
  out.Sample(1, Label("version", status.version()));
  out.One("uptime_seconds", "Time since the daemon started.", Seconds(status.uptime_ms() * 1000));
  out.One("warnings", "Faults of the daemon's set-up, such as a reload that failed.",
          status.warnings_size());
  out.One("sessions", "Sessions of all users.", status.session_count());
  out.One("leases", "Leases of all users.", status.lease_count());
  out.One("abandoned_sessions_total", "Sessions whose process exited holding leases.",
          status.counters().abandoned_sessions());
  AddUpstreamMetrics(status, out);
  AddMemoryMetrics(status, out);
  AddModelMetrics(status, out);
  return std::move(out.text);
}

std::string AnswerScrape(std::string_view request, Function<v1::GetStatusResponse()>& report) {
  const size_t start = request.find(' ') + 1;
  const std::string_view path = request.substr(start, request.find_first_of(" ?", start) - start);
  const bool is_found = path == "/metrics" || path == "/metrics/";
  const std::string body = is_found ? MetricsOf(report()) : "The metrics are at /metrics.\n";
  return fmt::format(
      "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
      "Content-Length: {}\r\nConnection: close\r\n\r\n{}",
      is_found ? "200 OK" : "404 Not Found", body.size(), request.starts_with("HEAD ") ? "" : body);
}

// Answers one request on each connection.
class MetricsServer final : public Subscription {
 public:
  MetricsServer(Loop& loop, ListeningSocket socket, Function<v1::GetStatusResponse()> report)
      : loop_(loop),
        report_(std::move(report)),
        listener_(loop, std::move(socket), [this](Fd accepted) { Add(std::move(accepted)); }) {}

 private:
  // Anyone may reach the port, so what its peers can hold is bounded.
  static constexpr size_t kMostScrapes = 16;
  static constexpr size_t kMostScrapeRequestBytes = 16 << 10;
  static constexpr Duration kLongestScrape = std::chrono::seconds(30);

  struct Scrape {
    Fd socket;
    std::string request;
    std::string unsent;
    std::unique_ptr<Watch> watch;
    Timer expiry;
  };

  void Add(Fd socket) {
    if (scrapes_.size() == kMostScrapes) {
      scrapes_.pop_front();
    }
    const auto scrape = scrapes_.insert(scrapes_.end(), {.socket = std::move(socket)});
    scrape->expiry = loop_.After(kLongestScrape, [this, scrape] { scrapes_.erase(scrape); });
    scrape->watch = loop_.WatchDescriptor(scrape->socket.Get(), [this, scrape](Watch::Events) {
      if (!Advance(*scrape)) {
        scrapes_.erase(scrape);
      }
    });
  }

  // Returns false when the connection is over.
  bool Advance(Scrape& scrape) {
    if (scrape.unsent.empty()) {
      const std::optional<std::string_view> bytes = ReceiveSome(scrape.socket);
      scrape.request += bytes.value_or("");
      if (scrape.request.find("\r\n\r\n") == std::string::npos) {
        return bytes && scrape.request.size() < kMostScrapeRequestBytes;
      }
      scrape.unsent = AnswerScrape(scrape.request, report_);
      scrape.watch->Await({.writable = true});
    }
    const std::optional<size_t> sent = SendSome(scrape.socket, scrape.unsent);
    return sent && !scrape.unsent.erase(0, *sent).empty();
  }

  Loop& loop_;
  Function<v1::GetStatusResponse()> report_;
  // The oldest comes first.
  std::list<Scrape> scrapes_;
  Listener listener_;
};

Result<Fd> ListenOnTcp(const std::vector<Endpoint>& endpoints) {
  // Of a name's addresses, IPv4's is the one that every scraper can reach.
  const Endpoint& endpoint = *std::ranges::max_element(
      endpoints, {}, [](const Endpoint& each) { return each.address.ss_family == AF_INET; });
  Fd port(socket(endpoint.address.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int on = 1;
  if (!port || setsockopt(port.Get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      bind(port.Get(), reinterpret_cast<const sockaddr*>(&endpoint.address), endpoint.length) !=
          0 ||
      listen(port.Get(), SOMAXCONN) != 0) {
    return Fail(v1::REASON_INTERNAL, "{}", ErrnoText(errno));
  }
  return port;
}

}  // namespace

Result<Fd> OpenMetricsPort(const std::string& address) {
  Result<Fd> port = address.empty() ? Fd() : Resolve(address).and_then(ListenOnTcp);
  if (!port) {
    return Fail(v1::REASON_INTERNAL,
                "cannot serve metrics on {}: {}. Give metrics.address a free port of this host",
                address, port.error().message());
  }
  return port;
}

std::unique_ptr<Subscription> ServeMetrics(Loop& loop, const std::string& address, Fd port,
                                           Function<v1::GetStatusResponse()> report) {
  return std::make_unique<MetricsServer>(loop, ListeningSocket(address, std::move(port)),
                                         std::move(report));
}

}  // namespace tensorlease::daemon
