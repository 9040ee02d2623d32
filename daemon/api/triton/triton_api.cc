#include "api/triton/triton_api.h"

#include "api/transport/session_anchor.h"
#include "api/triton/errors.h"
#include "api/triton/infer_stream.h"
#include "api/triton/pass_through.h"
#include "api/triton/region_calls.h"
#include "api/triton/relayed_inference.h"
#include "broker/api_limits.h"

namespace tensorlease::daemon {
void TritonApi::Serve(const std::string& method, const DuplexCallPtr& call) {
  if (method == "ModelStreamInfer") {
    ServeInferStream(context_, call);
    return;
  }
  call->Receive([this, method, call](std::optional<std::string> request) {
    Serve(method, call, std::move(request).value_or(""));
  });
}

void TritonApi::Serve(const std::string& method, const DuplexCallPtr& call, std::string request) {
  const Result<const Session*> session = CheckRoom(*call).and_then(
      [&] { return SessionOfProcess(context_.loop, context_.broker, call->From()); });
  if (!session) {
    call->TurnAway(session.error());
    return;
  }
  call->Hold(kCallBytes + request.size());
  if (method == "ModelInfer") {
    ParseInferRequest(context_.loop, std::move(request),
                      std::bind_front(&TritonApi::Infer, this, call));
  } else if (!ServeRegionCall(context_.broker, **session, method, call, request)) {
    PassThrough(context_.triton, method, call, std::move(request));
  }
}

void TritonApi::Infer(const DuplexCallPtr& call, InTritonsTerms<ParsedRequest> parsed) {
  if (call->IsOver()) {
    return;
  }
  InTritonsTerms<Translation> translated =
      TranslateForCaller(context_.loop, context_.broker, *call, std::move(parsed));
  if (!translated) {
    call->FinishWith(translated.error());
    return;
  }
  auto done = [call](auto answer) {
    if (answer) {
      call->Respond(std::move(*answer->value().mutable_infer_response()));
    } else {
      call->FinishWith(answer.error().status);
    }
  };
  AbandonWith(*call, SubmitRelayed(context_, *call, std::move(*translated), {.done = done}));
}

}  // namespace tensorlease::daemon
