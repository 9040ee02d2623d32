#include "upstream/http/route.h"

#include "base/log.h"
#include "upstream/classifier.h"
#include "upstream/http/discovery.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;

bool WantsHeader(const HttpReply& reply) {
  return reply.status == 401 || reply.status == 403;
}

// Explains an HTTP reply that does not list the canary.
const char* ExplainReply(const HttpReply& reply) {
  if (WantsHeader(reply)) {
    return "it wants a header, as Triton does with --http-restricted-api. Add that to "
           "upstream.headers";
  }
  return "it is not the same server as the gRPC port's";
}

}  // namespace

HttpRoute::HttpRoute(Loop& loop, const UpstreamConfig& config, std::string canary)
    : loop_(loop),
      grpc_address_(config.address),
      is_guessed_(config.http_address.empty() && config.discover_http && !config.tls.enabled),
      address_(is_guessed_ ? UsualHttpAddress(config.address) : config.http_address),
      barred_by_tls_(config.tls.enabled && !address_.empty()),
      canary_(std::move(canary)),
      client_(loop, config.headers) {}

void HttpRoute::Reset(bool canary_registered) {
  proven_ = false;
  ++attempt_;
  failures_ = 0;
  problem_.clear();
  retry_.reset();
  if (canary_registered && !address_.empty() && !barred_by_tls_) {
    Prove();
  }
}

void HttpRoute::Prove() {
  auto find = [is_guessed = is_guessed_, grpc = grpc_address_, http = address_] {
    return is_guessed ? FindHttpEndpoints(grpc, http) : Resolve(http);
  };
  loop_.Offload(std::move(find), [this, attempt = attempt_](const auto& endpoints) {
    if (attempt != attempt_) {
      return;
    }
    if (endpoints) {
      TryEndpoints(*endpoints);
    } else {
      NotProven(endpoints.error().message());
    }
  });
}

void HttpRoute::TryEndpoints(std::vector<Endpoint> endpoints) {
  client_.SetEndpoint(
      endpoints.front(),
      fmt::format("GET /v2/systemsharedmemory/region/{}/status HTTP/1.1\r\nHost: localhost\r\n\r\n",
                  canary_));
  endpoints.erase(endpoints.begin());
  auto on_reply = [this, attempt = attempt_, rest = std::move(endpoints)](HttpResult reply) {
    if (attempt != attempt_) {
      return;
    }
    if (reply && reply->status == 200 && reply->body.find(canary_) != std::string::npos) {
      proven_ = true;
      problem_.clear();
      Log(Severity::kInfo, "plain inference goes over HTTP, to {}", address_);
    } else if (!rest.empty() && !reply) {
      TryEndpoints(rest);
    } else if (is_guessed_ && reply) {
      GiveUp(ExplainReply(*reply));
    } else {
      NotProven(reply ? ExplainReply(*reply) : reply.error().cause);
    }
  };
  client_.Greet(std::move(on_reply));
}

void HttpRoute::NotProven(const std::string& cause) {
  // Triton opens its HTTP port just after its gRPC port, so the first failures are expected.
  constexpr int kQuickTries = 10;
  const bool lasting = ++failures_ >= kQuickTries;
  const std::string problem = fmt::format("{} is not used: {}", address_, cause);
  if (lasting && std::exchange(problem_, problem) != problem) {
    Log(is_guessed_ ? Severity::kInfo : Severity::kWarning, "the HTTP port {}", problem);
  }
  const Duration slowly = is_guessed_ ? 10s : 2s;
  retry_ = loop_.After(lasting ? slowly : 50ms, [this] { Prove(); });
}

// Leaves a guessed port alone until Triton restarts, since it may be another program's.
void HttpRoute::GiveUp(const std::string& cause) {
  Reset(/*canary_registered=*/false);
  Log(Severity::kInfo, "the HTTP port {} is not used: {}", address_, cause);
}

void HttpRoute::Doubt() {
  if (proven_) {
    Reset(/*canary_registered=*/true);
  }
}

bool HttpRoute::Takes(const Submission& submission) const {
  // Each takes a connection, and Triton may have no more than 1,024 descriptors.
  constexpr int kMostInferring = 256;
  // Triton has separate header settings for each port, so a guessed port may treat headers
  // differently.
  const bool may_differ =
      is_guessed_ && !submission.headers.empty() && !submission.has_http_headers;
  return proven_ && inferring_ < kMostInferring && !may_differ && SuitsHttp(submission);
}

void HttpRoute::Infer(const Submission& submission, Function<void(TritonReply)> done,
                      Function<void(Function<void(TritonReply)>)> otherwise) {
  auto on_reply = [this, &request = submission.request,
                   may_fall_back = is_guessed_ && !submission.has_http_headers,
                   done = std::move(done),
                   otherwise = std::move(otherwise)](HttpResult&& reply) mutable {
    --inferring_;
    if (may_fall_back && reply && WantsHeader(*reply)) {
      GiveUp(ExplainReply(*reply));
      otherwise(std::move(done));
      return;
    }
    if (reply) {
      const size_t size = reply->body.size();
      auto decode = [whole = std::move(*reply), &request]() mutable {
        const int code = whole.status == 503 ? grpc::UNAVAILABLE : 0;
        return TritonReply{.response = DecodeFromHttp(std::move(whole), request), .code = code};
      };
      loop_.OffloadIfLarge(size, std::move(decode), std::move(done));
      return;
    }
    Doubt();
    if (reply.error().sent) {
      done({Failure(ClassifyInference({UpstreamFault::Kind::kBroken, reply.error().cause}))});
    } else {
      otherwise(std::move(done));
    }
  };
  ++inferring_;
  client_.Send(EncodeForHttp(submission), std::move(on_reply));
}

bool HttpRoute::Takes(const RegionAddress& address) const {
  // Each takes a connection, and Triton does one at a time anyway.
  constexpr int kMostRegistering = 2;
  return proven_ && address.kind == v1::MEMORY_KIND_HOST && registering_ < kMostRegistering;
}

void HttpRoute::Register(const std::string& name, const RegionAddress& address,
                         Function<void(Reply<bool>)> done) {
  auto on_reply = [this, done = std::move(done)](const HttpResult& reply) mutable {
    --registering_;
    if (reply) {
      done(reply->status == 200);
      return;
    }
    Doubt();
    const UpstreamFault broken = {UpstreamFault::Kind::kBroken, reply.error().cause};
    done(reply.error().sent ? tl::unexpected(broken) : Reply<bool>(false));
  };
  ++registering_;
  client_.Send(EncodeRegistration(name, address), std::move(on_reply));
}

void HttpRoute::Close() {
  Reset(/*canary_registered=*/false);
  client_.Close();
}

void HttpRoute::Report(v1::UpstreamStatus& status) const {
  status.set_http_in_use(proven_);
  if (is_guessed_) {
    status.set_http_address(proven_ ? address_ : "");
    return;
  }
  status.set_http_address(address_);
  status.set_http_problem(
      barred_by_tls_ ? fmt::format("{} is not used: upstream.tls is on, and that port has no TLS. "
                                   "Remove upstream.http_address",
                                   address_)
                     : problem_);
}

}  // namespace tensorlease::daemon
