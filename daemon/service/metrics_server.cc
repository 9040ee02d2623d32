#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <list>
#include <utility>

#include "api/transport/listener.h"
#include "service/metrics.h"
#include "upstream/http/client.h"

namespace tensorlease::daemon {
namespace {

// Anyone may reach the port, so what its peers can hold is bounded.
constexpr size_t kMostScrapes = 16;
constexpr size_t kMostScrapeRequestBytes = 16 << 10;
constexpr Duration kLongestScrape = std::chrono::seconds(30);

std::string HttpResponse(std::string_view status, std::string_view body) {
  return fmt::format(
      "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
      "Content-Length: {}\r\nConnection: close\r\n\r\n{}",
      status, body.size(), body);
}

// Answers one request on each connection.
class MetricsServer final : public Subscription {
 public:
  MetricsServer(Loop& loop, ListeningSocket socket, Function<v1::GetStatusResponse()> report)
      : loop_(loop),
        report_(std::move(report)),
        listener_(loop, std::move(socket), [this](Fd accepted) { Add(std::move(accepted)); }) {}

 private:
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
      if (!(scrape->unsent.empty() ? Receive(*scrape) : Send(*scrape))) {
        scrapes_.erase(scrape);
      }
    });
  }

  // These two return false when the connection is over.
  bool Receive(Scrape& scrape) {
    const std::optional<std::string_view> bytes = ReceiveSome(scrape.socket);
    scrape.request += bytes.value_or("");
    if (scrape.request.find("\r\n\r\n") == std::string::npos) {
      return bytes && scrape.request.size() < kMostScrapeRequestBytes;
    }
    scrape.unsent = Respond(scrape.request);
    scrape.watch->Await({.writable = true});
    return Send(scrape);
  }

  static bool Send(Scrape& scrape) {
    const std::optional<size_t> sent = SendSome(scrape.socket, scrape.unsent);
    return sent && !scrape.unsent.erase(0, *sent).empty();
  }

  std::string Respond(std::string_view request) {
    const size_t start = request.find(' ') + 1;
    const std::string_view path = request.substr(start, request.find_first_of(" ?", start) - start);
    std::string response = path == "/metrics" || path == "/metrics/"
                               ? HttpResponse("200 OK", MetricsOf(report_()))
                               : HttpResponse("404 Not Found", "The metrics are at /metrics.\n");
    if (request.starts_with("HEAD ")) {
      response.resize(response.find("\r\n\r\n") + 4);
    }
    return response;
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

Result<std::unique_ptr<Subscription>> ServeMetrics(Loop& loop, const std::string& address,
                                                   Function<v1::GetStatusResponse()> report) {
  Result<Fd> port = Resolve(address).and_then(ListenOnTcp);
  if (!port) {
    return Fail(v1::REASON_INTERNAL,
                "cannot serve metrics on {}: {}. Give metrics.address a free port of this host",
                address, port.error().message());
  }
  return std::make_unique<MetricsServer>(loop, ListeningSocket(address, std::move(*port)),
                                         std::move(report));
}

}  // namespace tensorlease::daemon
