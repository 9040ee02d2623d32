#include "upstream/http/client.h"

#include <absl/strings/numbers.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <cerrno>
#include <functional>

#include "base/fd.h"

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

// Any of its handlers may end with the connection destroying itself.
class HttpClient::Connection {
 public:
  Connection(HttpClient& client, Fd socket)
      : client_(client),
        socket_(std::move(socket)),
        watch_(client.loop_.WatchDescriptor(socket_.Get(),
                                            std::bind_front(&Connection::OnReady, this))) {}

  bool IsIdle() const { return done_ == nullptr; }

  void Begin(std::string request, std::optional<Duration> deadline,
             Function<void(HttpResult)> done) {
    done_ = std::move(done);
    unsent_ = std::move(request.insert(request.find("\r\n"), client_.headers_));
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
    is_reusable_ = false;
    Finish(tl::unexpected(HttpFailure{unsent_.empty(), std::move(cause)}));
  }

  // Closes the connection now if it is idle, or else after its reply.
  void Retire() {
    is_reusable_ = false;
    if (IsIdle()) {
      Destroy();
    }
  }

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
    if (IsIdle()) {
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
      is_reusable_ = is_reusable_ && parser_->keep_alive() && unparsed_.empty() && unsent_.empty();
      if (expiry_ == nullptr) {
        is_reusable_ = is_reusable_ && parser_->get().result_int() == 200;
        expiry_ = client_.loop_.After(kReuseLimit, [this] { Retire(); });
      }
      Finish(ToReply(parser_->get()));
    }
  }

  void Finish(HttpResult result) {
    Function<void(HttpResult)> done = std::exchange(done_, nullptr);
    timer_.reset();
    poll_.reset();
    if (!is_reusable_) {
      Destroy();
    }
    if (done != nullptr) {
      done(std::move(result));
    }
  }

  void Destroy() {
    auto& all = client_.connections_;
    all.erase(std::ranges::find(all, this, &std::unique_ptr<Connection>::get));
  }

  HttpClient& client_;
  Fd socket_;
  std::unique_ptr<Watch> watch_;
  bool is_reusable_ = true;
  // Set when the greeting has been answered.
  Timer expiry_;
  // The rest is for the request under way.
  Function<void(HttpResult)> done_;
  Timer timer_;
  std::unique_ptr<Subscription> poll_;
  std::string unsent_;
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
  // Go backwards, because an idle connection removes itself.
  for (size_t index = connections_.size(); index > 0; --index) {
    connections_[index - 1]->Retire();
  }
}

void HttpClient::Greet(Function<void(HttpResult)> done) {
  if (Fd socket = Dial(endpoint_)) {
    connections_.push_back(std::make_unique<Connection>(*this, std::move(socket)));
    connections_.back()->Begin(greeting_, kGreetingDeadline, std::move(done));
  } else {
    const HttpResult failure = tl::unexpected(HttpFailure{.cause = ErrnoText(errno)});
    loop_.Soon(std::bind_front(std::move(done), failure));
  }
}

HttpClient::Connection* HttpClient::FindIdle() const {
  const auto idle = std::ranges::find_if(connections_, &Connection::IsIdle);
  return idle == connections_.end() ? nullptr : idle->get();
}

void HttpClient::Send(std::string request, Function<void(HttpResult)> done) {
  if (Connection* idle = FindIdle()) {
    idle->Begin(std::move(request), std::nullopt, std::move(done));
    return;
  }
  Greet([this, request = std::move(request),
         done = std::move(done)](const HttpResult& reply) mutable {
    if (reply && reply->status == 200 && FindIdle() != nullptr) {
      Send(std::move(request), std::move(done));
    } else {
      done(tl::unexpected(HttpFailure{.cause = "a new connection was not accepted"}));
    }
  });
}

void HttpClient::Close() {
  while (!connections_.empty()) {
    connections_.back()->Break("the daemon is stopping");
  }
}

}  // namespace tensorlease::daemon
