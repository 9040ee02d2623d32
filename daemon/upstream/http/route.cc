#include "upstream/http/route.h"

#include "base/log.h"
#include "upstream/http/wire.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;

// The same host with Triton's usual HTTP port. Empty unless the address has its usual gRPC port.
std::string UsualHttpAddress(const std::string& grpc_address) {
  if (grpc_address.starts_with("unix:") || !grpc_address.ends_with(":8001")) {
    return {};
  }
  return grpc_address.substr(0, grpc_address.rfind(':')) + ":8000";
}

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

HttpRoute::HttpRoute(Triton& triton)
    : triton_(triton),
      is_guessed_(triton.config.http_address.empty() && triton.config.discover_http),
      address_(is_guessed_ ? UsualHttpAddress(triton.config.address) : triton.config.http_address),
      client_(triton.loop, triton.config.headers) {}

bool HttpRoute::Takes(const Submission& submission) const {
  // Each takes a connection, and Triton may have no more than 1,024 descriptors.
  constexpr int kMostInferring = 256;
  // Triton has separate header settings for each port, so a guessed port may treat headers
  // differently.
  const bool may_differ =
      is_guessed_ && !submission.headers.empty() && !submission.has_http_headers;
  return InUse() && inferring_ < kMostInferring && !may_differ && SuitsHttp(submission);
}

void HttpRoute::Submit(const Submission& submission, Function<void(TritonReply)> done) {
  auto on_reply = [this, submission, done = std::move(done)](HttpResult&& reply) mutable {
    --inferring_;
    if (reply && WantsHeader(*reply) && is_guessed_ && !submission.has_http_headers) {
      GiveUp(*reply);
      triton_.grpc_route.Submit(submission, {.done = std::move(done)});
    } else if (reply) {
      const size_t size = reply->body.size();
      auto decode = [whole = std::move(*reply), &request = submission.request]() mutable {
        const int code = whole.status == 503 ? grpc::UNAVAILABLE : 0;
        return TritonReply{.response = DecodeFromHttp(std::move(whole), request), .code = code};
      };
      triton_.loop.OffloadIfLarge(size, std::move(decode), std::move(done));
    } else if (reply.error().sent) {
      done({Failure(ClassifyInference({UpstreamFault::Kind::kBroken, reply.error().cause}))});
    } else {
      triton_.grpc_route.Submit(submission, {.done = std::move(done)});
    }
  };
  ++inferring_;
  triton_.counters.set_http_requests(triton_.counters.http_requests() + 1);
  Send(EncodeForHttp(submission), std::move(on_reply));
}

void HttpRoute::Reset(bool canary_registered) {
  proof_ = std::make_shared<Proof>();
  // The route is not encrypted, so it must not carry what TLS is to protect.
  if (canary_registered && !address_.empty() && !triton_.config.tls.enabled) {
    Prove();
  }
}

void HttpRoute::Prove() {
  auto find = [is_guessed = is_guessed_, grpc = triton_.config.address, http = address_] {
    return is_guessed ? FindHttpEndpoints(grpc, http) : Resolve(http);
  };
  auto on_found = [this](Proof&, const Result<std::vector<Endpoint>>& endpoints) {
    endpoints ? TryEndpoints(*endpoints) : NotProven(endpoints.error().message());
  };
  triton_.loop.Offload(std::move(find), IfAlive(std::weak_ptr(proof_), on_found));
}

void HttpRoute::TryEndpoints(std::vector<Endpoint> endpoints) {
  const std::string& canary = triton_.canary.RegionName();
  client_.SetEndpoint(
      endpoints.front(),
      fmt::format("GET /v2/systemsharedmemory/region/{}/status HTTP/1.1\r\nHost: localhost\r\n\r\n",
                  canary));
  endpoints.erase(endpoints.begin());
  auto on_reply = [this, canary, rest = std::move(endpoints)](Proof& proof, HttpResult reply) {
    if (reply && reply->status == 200 && reply->body.find(canary) != std::string::npos) {
      proof = {.holds = true};
      Log(Severity::kInfo, "plain inference goes over HTTP, to {}", address_);
    } else if (!rest.empty() && !reply) {
      TryEndpoints(rest);
    } else if (is_guessed_ && reply) {
      GiveUp(*reply);
    } else {
      NotProven(reply ? ExplainReply(*reply) : reply.error().cause);
    }
  };
  client_.Greet(IfAlive(std::weak_ptr(proof_), std::move(on_reply)));
}

void HttpRoute::NotProven(const std::string& cause) {
  // Triton opens its HTTP port just after its gRPC port, so the first failures are expected.
  constexpr int kQuickTries = 10;
  const bool lasting = ++proof_->failures >= kQuickTries;
  const std::string problem = fmt::format("{} is not used: {}", address_, cause);
  if (lasting && std::exchange(proof_->problem, problem) != problem) {
    Log(is_guessed_ ? Severity::kInfo : Severity::kWarning, "the HTTP port {}", problem);
  }
  const Duration slowly = is_guessed_ ? 10s : 2s;
  proof_->retry = triton_.loop.After(lasting ? slowly : 50ms, [this] { Prove(); });
}

// Leaves a guessed port alone until Triton restarts, since it may be another program's.
void HttpRoute::GiveUp(const HttpReply& reply) {
  Reset(/*canary_registered=*/false);
  Log(Severity::kInfo, "the HTTP port {} is not used: {}", address_, ExplainReply(reply));
}

void HttpRoute::Close() {
  Reset(/*canary_registered=*/false);
  client_.Close();
}

void HttpRoute::Report(v1::UpstreamStatus& status) const {
  status.set_http_in_use(InUse());
  status.set_http_address(InUse() || !is_guessed_ ? address_ : "");
  if (is_guessed_ || address_.empty()) {
    return;
  }
  status.set_http_problem(
      triton_.config.tls.enabled
          ? address_ +
                " is not used: upstream.tls is on, and that port has no TLS. Remove "
                "upstream.http_address"
          : proof_->problem);
}

}  // namespace tensorlease::daemon
