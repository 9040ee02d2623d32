#include "api/transport/grpc/server.h"
#include "grpc/health/v1/health.pb.h"

namespace tensorlease::daemon {
namespace {

void AnswerHealth(GrpcCall& call, bool watching, const std::string& request) {
  using Response = grpc::health::v1::HealthCheckResponse;
  grpc::health::v1::HealthCheckRequest question;
  if (!question.ParseFromString(request)) {
    call.FinishWith({grpc::INVALID_ARGUMENT, "the request is not a HealthCheckRequest"});
    return;
  }
  const std::string& ours = v1::Error::descriptor()->file()->service(0)->full_name();
  const bool is_known = question.service().empty() || question.service() == ours;
  Response answer;
  answer.set_status(is_known ? Response::SERVING : Response::SERVICE_UNKNOWN);
  if (watching) {
    // The answer holds until the daemon stops, and that ends the call.
    call.Send(answer, [] {});
  } else if (is_known) {
    call.Respond(answer);
  } else {
    call.FinishWith({grpc::NOT_FOUND, fmt::format("ask about {}, or name no service", ours)});
  }
}

}  // namespace

void ServeHealth(bool watching, const GrpcCallPtr& call) {
  call->Receive([call, watching](std::optional<std::string> request) {
    AnswerHealth(*call, watching, std::move(request).value_or(""));
  });
}

}  // namespace tensorlease::daemon
