#include "api/handlers.h"

#include <tuple>

#include "api/session_anchor.h"

namespace tensorlease::daemon {

Handlers::Handlers(Router& router, Loop& loop, Broker& broker, Reporter report)
    : loop_(loop), broker_(broker), report_(std::move(report)) {
  router.Add("OpenSession", this, &Handlers::OpenSession);
  router.Add("Lease", this, &Handlers::Lease);
  router.Add("PlanLayout", this, &Handlers::PlanLayout);
  router.Add("Release", this, &Handlers::Release);
  router.Add("Write", this, &Handlers::Write);
  router.Add("Read", this, &Handlers::Read);
  router.Add("Infer", this, &Handlers::Infer);
  router.Add("InferStream", this, &Handlers::InferStream);
  router.Add("Settle", this, &Handlers::Settle);
  router.Add("EndSequence", this, &Handlers::EndSequence);
  router.Add("GetStatus", this, &Handlers::GetStatus);
  router.Add("Revoke", this, &Handlers::Revoke);
}

void Handlers::OpenSession(const CallPtr& call, const v1::OpenSessionRequest& request) {
  AnchorSession(loop_, broker_, call, request);
}

void Handlers::Lease(const CallPtr& call, const v1::LeaseRequest& request) {
  auto done = [this, call, token = request.session()](Result<v1::LeaseResponse> leased) {
    if (!leased || !call->IsOver()) {
      RespondTo<v1::LeaseResponse>(call)(std::move(leased));
      return;
    }
    // The client will never hear of these leases.
    for (const v1::LeaseInfo& lease : leased->leases()) {
      loop_.Soon([this, caller = call->Who(), token, id = lease.id()] {
        std::ignore = broker_.Release(caller, token, id);
      });
    }
  };
  broker_.Lease(call->Who(), request, [call] { return call->IsOver(); }, std::move(done));
}

void Handlers::PlanLayout(const CallPtr& call, const v1::PlanLayoutRequest& request) {
  const auto wrap = [](v1::PlanLayoutResponse& response, v1::Layout layout) {
    *response.mutable_layout() = std::move(layout);
  };
  broker_.PlanLayout(request.layout(), RespondTo<v1::PlanLayoutResponse, v1::Layout>(call, wrap));
}

void Handlers::Release(const CallPtr& call, const v1::ReleaseRequest& request) {
  Acknowledge<v1::ReleaseResponse>(call)(
      broker_.Release(call->Who(), request.session(), request.lease_id()));
}

void Handlers::Write(const CallPtr& call, v1::WriteRequest& request) {
  broker_.Write(
      call->Who(), std::move(request), [call] { return call->IsOver(); },
      Acknowledge<v1::WriteResponse>(call));
}

void Handlers::Read(const CallPtr& call, const v1::ReadRequest& request) {
  const auto wrap = [](v1::ReadResponse& response, std::string data) {
    response.set_data(std::move(data));
  };
  call->AnnounceResponse(std::min(request.slice().byte_size(), kMaxChunkBytes));
  broker_.Read(call->Who(), request, RespondTo<v1::ReadResponse, std::string>(call, wrap));
}

void Handlers::Infer(const CallPtr& call, v1::InferRequest& request) {
  Submit(call, std::move(request), {.done = RespondTo<v1::InferResponse>(call)});
}

void Handlers::InferStream(const CallPtr& call, v1::InferStreamRequest& request) {
  const auto part = [call](v1::InferResponse response, Task more) {
    v1::InferStreamResponse message;
    *message.mutable_response() = std::move(response);
    call->Send(std::move(message), std::move(more));
  };
  const auto done = [call](Result<v1::InferResponse> ended) {
    if (ended) {
      call->EndStream();
    } else {
      call->Fail(std::move(ended.error()));
    }
  };
  call->ExpireAfter(request.request().timeout_us());
  Submit(call, std::move(*request.mutable_request()), {.part = part, .done = done});
}

void Handlers::Submit(const CallPtr& call, v1::InferRequest&& request, Answer answer) {
  request.set_timeout_us(call->Timeout());
  answer.pacer = call->From().replies;
  // Setting a string allocates, even if it is empty.
  if (const auto parent = call->Header("traceparent"); parent && request.traceparent().empty()) {
    request.set_traceparent(std::string(*parent));
  }
  if (const auto state = call->Header("tracestate"); state && request.tracestate().empty()) {
    request.set_tracestate(std::string(*state));
  }
  const std::weak_ptr<Inference> submitted =
      broker_.Infer(call->Who(), std::move(request), std::move(answer));
  call->OnAbandoned([submitted](Abandonment how, const Error& cause) {
    if (const std::shared_ptr<Inference> inference = submitted.lock()) {
      inference->Abandon(cause, /*stop_model=*/how == Abandonment::kCancelled);
    }
  });
}

void Handlers::Settle(const CallPtr& call, const v1::SettleRequest& request) {
  broker_.Settle(
      call->Who(), request, [call] { return call->IsOver(); }, RespondTo<v1::SettleResponse>(call));
}

void Handlers::EndSequence(const CallPtr& call, const v1::EndSequenceRequest& request) {
  broker_.EndSequence(call->Who(), request, Acknowledge<v1::EndSequenceResponse>(call));
}

void Handlers::GetStatus(const CallPtr& call, const v1::GetStatusRequest& request) {
  call->Respond(report_(call->Who(), request.brief()));
}

void Handlers::Revoke(const CallPtr& call, const v1::RevokeRequest& request) {
  Acknowledge<v1::RevokeResponse>(call)(
      CheckAdministrator(*call, "revoke").and_then([&] { return broker_.Revoke(request); }));
}

}  // namespace tensorlease::daemon
