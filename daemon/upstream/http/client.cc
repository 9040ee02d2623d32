#include "upstream/http/client.h"

#include <absl/strings/numbers.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <cerrno>
#include <cstring>
#include <functional>

#include "base/fd.h"
#include "upstream/http/discovery.h"

namespace tensorlease::daemon {
namespace {

namespace http = boost::beast::http;

// Triton cannot shut down while a connection is open, so do not reuse one for longer than this.
constexpr Duration kReuseLimit = std::chrono::milliseconds(500);
constexpr Duration kGreetingDeadline = std::chrono::seconds(5);

HttpReply ToReply(http::response<http::string_body>& message) {
  HttpReply reply = {.status = message.result_int(), .body = std::move(message.body())};
  size_t json_length = 0;
  if (absl::SimpleAtoi(std::string(message["Inference-Header-Content-Length"]), &json_length)) {
    reply.json_length = json_length;
  }
  return reply;
}

// Starts to connect; a failure shows at the first write. On failure, errno says why.
Fd Dial(const Endpoint& endpoint) {
  Fd socket = UnlessInReserve(
      Fd(::socket(endpoint.address.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)),
      DescriptorUse::kHttpToTriton);
  if (!socket) {
    return socket;
  }
  const int on = 1;
  setsockopt(socket.Get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  const auto* address = reinterpret_cast<const sockaddr*>(&endpoint.address);
  if (connect(socket.Get(), address, endpoint.length) != 0 && errno != EINPROGRESS) {
    return {};
  }
  // Another user may have taken the port since Triton stopped. Checking after connect avoids a
  // race.
  if (endpoint.listener && ListeningUser(endpoint) != endpoint.listener) {
    errno = ECONNREFUSED;
    return {};
  }
  return socket;
}

}  // namespace

Result<std::vector<Endpoint>> Resolve(const std::string& address) {
  const size_t colon = address.rfind(':');
  std::string host = address.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  }
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), address.substr(colon + 1).c_str(), &hints, &found);
  if (error != 0) {
    return Fail(v1::REASON_UPSTREAM_UNAVAILABLE, "{}", gai_strerror(error));
  }
  std::vector<Endpoint> endpoints;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    Endpoint& endpoint = endpoints.emplace_back(Endpoint{.length = entry->ai_addrlen});
    std::memcpy(&endpoint.address, entry->ai_addr, entry->ai_addrlen);
  }
  freeaddrinfo(found);
  return endpoints;
}

// Any of its handlers may end with the client destroying it.
class HttpClient::Connection {
 public:
  Connection(HttpClient& client, Fd socket)
      : endpoint_serial(client.endpoint_serial_),
        client_(client),
        socket_(std::move(socket)),
        watch_(client.loop_.WatchDescriptor(socket_.Get(),
                                            std::bind_front(&Connection::OnReady, this))) {}

  void Begin(std::string request, std::optional<Duration> deadline) {
    unsent_ = std::move(request);
    parser_.emplace();
    parser_->eager(true);
    parser_->body_limit(std::numeric_limits<int32_t>::max());
    poll_ = client_.loop_.PollForReply();
    if (deadline) {
      timer_ = client_.loop_.After(*deadline, [this] { Break("no answer in time"); });
    }
    if (const int error = Write()) {
      timer_ = client_.loop_.After({}, [this, error] { Break(ErrnoText(error)); });
    }
  }

  void Break(std::string cause) {
    client_.Finish(*this, tl::unexpected(HttpFailure{unsent_.empty(), std::move(cause)}), false);
  }

  const uint64_t endpoint_serial;
  // Set when the first reply arrives.
  std::optional<TimePoint> reusable_until;
  Function<void(HttpResult)> done;

 private:
  // Returns 0 or an errno.
  int Write() {
    const std::optional<size_t> sent = SendSome(socket_, unsent_);
    const int error = sent ? 0 : errno;
    unsent_.erase(0, sent.value_or(0));
    watch_->Await({.readable = error == 0, .writable = error == 0 && !unsent_.empty()});
    return error;
  }

  void OnReady(Watch::Events ready) {
    if (ready.writable) {
      if (const int error = Write()) {
        Break(ErrnoText(error));
      }
    } else if (const std::optional<std::string_view> bytes = ReceiveSome(socket_); !bytes) {
      Break(errno != 0 ? ErrnoText(errno) : "the connection was closed");
    } else if (!bytes->empty()) {
      Parse(*bytes);
    }
  }

  void Parse(std::string_view bytes) {
    if (!parser_) {
      Break("no reply was due");
      return;
    }
    // Beast parses the HTTP head only once all of it has arrived.
    if (!unparsed_.empty()) {
      unparsed_ += bytes;
      bytes = unparsed_;
    }
    boost::system::error_code error;
    const size_t used = parser_->put(boost::asio::const_buffer(bytes.data(), bytes.size()), error);
    unparsed_ = std::string(bytes.substr(used));
    if (error && error != http::error::need_more) {
      Break("the reply is not HTTP: " + error.message());
    } else if (parser_->is_done()) {
      const bool reusable = parser_->keep_alive() && unparsed_.empty() && unsent_.empty();
      HttpReply reply = ToReply(parser_->get());
      parser_.reset();
      timer_.reset();
      poll_.reset();
      client_.Finish(*this, std::move(reply), reusable);
    }
  }

  HttpClient& client_;
  Fd socket_;
  std::unique_ptr<Watch> watch_;
  Timer timer_;
  std::unique_ptr<Subscription> poll_;
  std::string unsent_;
  // Set while a reply is due.
  std::optional<http::response_parser<http::string_body>> parser_;
  std::string unparsed_;
};

HttpClient::HttpClient(Loop& loop, const std::map<std::string, HeaderConfig>& headers)
    : loop_(loop) {
  for (const auto& [name, header] : headers) {
    headers_ += fmt::format("\r\n{}: {}", name, header.value);
  }
}

HttpClient::~HttpClient() = default;

void HttpClient::SetEndpoint(const Endpoint& endpoint, std::string greeting) {
  endpoint_ = endpoint;
  greeting_ = std::move(greeting);
  ++endpoint_serial_;
  idle_.clear();
}

void HttpClient::Greet(Function<void(HttpResult)> done) {
  if (Fd socket = Dial(endpoint_)) {
    Begin(std::make_unique<Connection>(*this, std::move(socket)), greeting_, kGreetingDeadline,
          std::move(done));
  } else {
    const HttpResult failure = tl::unexpected(HttpFailure{.cause = ErrnoText(errno)});
    loop_.Soon(std::bind_front(std::move(done), failure));
  }
}

void HttpClient::Send(std::string request, Function<void(HttpResult)> done) {
  if (!idle_.empty()) {
    std::unique_ptr<Connection> connection = std::move(idle_.back());
    idle_.pop_back();
    Begin(std::move(connection), std::move(request), std::nullopt, std::move(done));
    return;
  }
  Greet([this, request = std::move(request),
         done = std::move(done)](const HttpResult& reply) mutable {
    if (reply && reply->status == 200 && !idle_.empty()) {
      Send(std::move(request), std::move(done));
    } else {
      done(tl::unexpected(HttpFailure{.cause = "a new connection was not accepted"}));
    }
  });
}

void HttpClient::Begin(std::unique_ptr<Connection> connection, std::string request,
                       std::optional<Duration> deadline, Function<void(HttpResult)> done) {
  if (!headers_.empty()) {
    request.insert(request.find("\r\n"), headers_);
  }
  Connection* busy = connection.get();
  busy_.emplace(busy, std::move(connection));
  busy->done = std::move(done);
  busy->Begin(std::move(request), deadline);
}

void HttpClient::Finish(Connection& connection, HttpResult result, bool reusable) {
  auto busy = busy_.extract(&connection);
  if (busy.empty()) {
    std::erase_if(idle_, [&](const auto& idle) { return idle.get() == &connection; });
    return;
  }
  auto done = std::exchange(connection.done, nullptr);
  const TimePoint now = loop_.Now();
  connection.reusable_until = connection.reusable_until.value_or(now + kReuseLimit);
  if (reusable && connection.endpoint_serial == endpoint_serial_ &&
      now < connection.reusable_until) {
    idle_.push_back(std::move(busy.mapped()));
    CloseIdleLater();
  }
  done(std::move(result));
}

void HttpClient::CloseIdleLater() {
  if (idle_timer_ != nullptr || idle_.empty()) {
    return;
  }
  idle_timer_ = loop_.After(kReuseLimit / 2, [this] {
    std::erase_if(idle_, [&](const auto& idle) { return idle->reusable_until <= loop_.Now(); });
    idle_timer_.reset();
    CloseIdleLater();
  });
}

void HttpClient::Close() {
  while (!busy_.empty()) {
    busy_.begin()->first->Break("the daemon is stopping");
  }
  idle_.clear();
}

}  // namespace tensorlease::daemon
