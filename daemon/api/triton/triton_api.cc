#include "api/triton/triton_api.h"

#include "api/transport/session_anchor.h"

namespace tensorlease::daemon {
namespace {

void ServeInfer(ApiContext& context, const GrpcCallPtr& call,
                InTritonsTerms<ParsedRequest> parsed) {
  if (call->IsOver()) {
    return;
  }
  InTritonsTerms<Translation> translated =
      TranslateForCaller(context.loop, context.broker, *call, std::move(parsed));
  if (!translated) {
    call->FinishWith(translated.error());
    return;
  }
  auto done = [call](relay::RelayResponse answer) {
    answer.has_failure() ? call->FinishWith(StatusOf(answer.failure()))
                         : call->Respond(std::move(*answer.mutable_infer()));
  };
  AbandonWith(*call, SubmitRelayed(context, *call, std::move(*translated), {.done = done}));
}

void ServeFirstMessage(ApiContext& context, const std::string& method, const GrpcCallPtr& call,
                       std::string request) {
  const Result<const Session*> session = CheckRoom(*call).and_then(
      [&] { return SessionOfProcess(context.loop, context.broker, call->From()); });
  if (!session) {
    if (method == "ModelInfer") {
      context.broker.NoteTurnedAway(call->Who(), "", "", session.error());
    }
    call->TurnAway(session.error());
    return;
  }
  call->Hold(kCallBytes + request.size());
  const auto answer = [call](InTritonsTerms<inference::Empty> response) {
    response ? call->Respond(std::move(*response)) : call->FinishWith(response.error());
  };
  if (method == "ModelInfer") {
    ParseInferRequest(context.loop, std::move(request),
                      std::bind_front(ServeInfer, std::ref(context), call));
  } else if (!ServeRegionCall(context.broker, **session, method, call->Who(), request, answer)) {
    PassThrough(context.triton, method, call, std::move(request));
  }
}

}  // namespace

void ServeTritonApi(ApiContext& context, const std::string& method, const GrpcCallPtr& call) {
  // Accept messages as large as Triton does.
  call->SetLimits(
      {.message_bytes = std::numeric_limits<int32_t>::max(), .held_bytes = kMostRelayedBytes});
  if (method == "ModelStreamInfer") {
    ServeInferStream(context, call);
    return;
  }
  call->Receive([&context, method, call](std::optional<std::string> request) {
    ServeFirstMessage(context, method, call, std::move(request).value_or(""));
  });
}

}  // namespace tensorlease::daemon
