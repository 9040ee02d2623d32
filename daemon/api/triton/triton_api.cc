#include "api/triton/triton_api.h"

#include "api/session_anchor.h"
#include "api/triton/errors.h"
#include "api/triton/infer_stream.h"
#include "api/triton/pass_through.h"
#include "api/triton/region_calls.h"
#include "api/triton/translation.h"
#include "broker/api_limits.h"

namespace tensorlease::daemon {
void TritonApi::Serve(const std::string& method, const DuplexCallPtr& call) {
  if (method == "ModelStreamInfer") {
    ServeInferStream(loop_, broker_, call);
    return;
  }
  call->Receive([this, method, call](std::optional<std::string> request) {
    Serve(method, call, std::move(request).value_or(""));
  });
}

void TritonApi::Serve(const std::string& method, const DuplexCallPtr& call, std::string request) {
  const Result<const Session*> session =
      CheckRoom(*call).and_then([&] { return SessionOfProcess(loop_, broker_, call->From()); });
  if (!session) {
    call->TurnAway(session.error());
    return;
  }
  call->Hold(kCallBytes + request.size());
  if (method == "ModelInfer") {
    ParseInferRequest(loop_, std::move(request), std::bind_front(&TritonApi::Infer, this, call));
  } else if (!ServeRegionCall(broker_, **session, method, call, request)) {
    PassThrough(triton_, method, call, std::move(request));
  }
}

void TritonApi::Infer(const DuplexCallPtr& call, InTritonsTerms<Relay> parsed) {
  if (call->IsOver()) {
    return;
  }
  InTritonsTerms<Translation> translated =
      TranslateForCaller(loop_, broker_, *call, std::move(parsed));
  if (!translated) {
    call->FinishWith(translated.error());
    return;
  }
  auto done = [call, asked = translated->asked](Result<v1::InferResponse> response) {
    if (response) {
      call->Respond(
          std::move(*TranslateBack(std::move(*response), *asked).mutable_infer_response()));
    } else {
      call->FinishWith(InferenceStatus(response.error(), *asked));
    }
  };
  const std::weak_ptr<Inference> submitted = broker_.Infer(
      call->Who(), std::move(translated->request), {.done = done, .pacer = call->From().replies},
      {.relay = RelayOf(translated->asked)});
  call->OnAbandoned([submitted](Abandonment how, const Error& cause) {
    if (const std::shared_ptr<Inference> inference = submitted.lock()) {
      inference->Abandon(cause, /*stop_model=*/how == Abandonment::kCancelled);
    }
  });
}

}  // namespace tensorlease::daemon
