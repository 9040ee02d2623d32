#include "api/native/handlers.h"

#include <tuple>

#include "api/request_checks.h"
#include "api/transport/session_anchor.h"

namespace tensorlease::daemon {
namespace {

Result<> CheckLeaseRequest(const v1::LeaseRequest& request) {
  if (!request.has_layout() && request.byte_size() == 0) {
    return Fail(v1::REASON_INVALID_REQUEST, "a lease needs a layout, or a size of at least 1 byte");
  }
  if (request.has_layout() && request.placement().ByteSizeLong() > 0) {
    return Fail(v1::REASON_INVALID_REQUEST, "give a layout's placement in the layout itself");
  }
  return request.has_layout() ? CheckLayoutSpec(request.layout())
                              : CheckPlacement(request.placement());
}

}  // namespace

Handlers::Handlers(Router& router, InferenceContext& context, Reporter report)
    : context_(context), loop_(context.loop), broker_(context.broker), report_(std::move(report)) {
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
    // The client will never learn of these leases, so release them.
    for (const v1::LeaseInfo& lease : leased->leases()) {
      loop_.Soon([this, caller = call->Who(), token, id = lease.id()] {
        std::ignore = broker_.Release(caller, token, id);
      });
    }
  };
  const auto given_up = [call] { return call->IsOver(); };
  if (const Result<> checked = CheckLeaseRequest(request); !checked) {
    call->Fail(checked.error());
  } else if (request.has_layout()) {
    PlanAfresh(request.layout(), [this, call, request, given_up, done](Result<v1::Layout> layout) {
      layout ? broker_.Lease(call->Who(), request, given_up, done, std::move(*layout))
             : call->Fail(std::move(layout.error()));
    });
  } else {
    broker_.Lease(call->Who(), request, given_up, std::move(done));
  }
}

void Handlers::PlanLayout(const CallPtr& call, const v1::PlanLayoutRequest& request) {
  const auto wrap = [](v1::PlanLayoutResponse& response, v1::Layout layout) {
    *response.mutable_layout() = std::move(layout);
  };
  Done<v1::Layout> done = RespondTo<v1::PlanLayoutResponse, v1::Layout>(call, wrap);
  const v1::LayoutSpec& spec = request.layout();
  if (const Result<> checked = CheckLayoutSpec(spec); !checked) {
    done(Forward(checked));
    return;
  }
  if (const auto model = context_.triton.KnownModel(spec.model(), spec.version())) {
    if (Result<v1::Layout> layout = daemon::PlanLayout(spec, *model)) {
      done(std::move(layout));
      return;
    }
  }
  PlanAfresh(spec, std::move(done));
}

void Handlers::PlanAfresh(const v1::LayoutSpec& spec, Done<v1::Layout> done) {
  context_.triton.FetchModel(
      spec.model(), spec.version(),
      [spec, done = std::move(done)](Result<std::shared_ptr<const Model>> model) mutable {
        done(model ? daemon::PlanLayout(spec, **model) : Forward(model));
      });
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
  SubmitNative(context_, declarations_, call, std::move(request), /*as_stream=*/false);
}

void Handlers::InferStream(const CallPtr& call, v1::InferStreamRequest& request) {
  call->ExpireAfter(request.request().timeout_us());
  SubmitNative(context_, declarations_, call, std::move(*request.mutable_request()),
               /*as_stream=*/true);
}

void Handlers::Settle(const CallPtr& call, const v1::SettleRequest& request) {
  broker_.Settle(
      call->Who(), request, [call] { return call->IsOver(); }, RespondTo<v1::SettleResponse>(call));
}

void Handlers::EndSequence(const CallPtr& call, const v1::EndSequenceRequest& request) {
  const Result<> checked = CheckModelName(request.model(), "").and_then([&] {
    return CheckSequence(request.sequence());
  });
  if (checked) {
    broker_.EndSequence(call->Who(), request, Acknowledge<v1::EndSequenceResponse>(call));
  } else {
    call->Fail(checked.error());
  }
}

void Handlers::GetStatus(const CallPtr& call, const v1::GetStatusRequest& request) {
  call->Respond(report_(call->Who(), request.brief()));
}

void Handlers::Revoke(const CallPtr& call, const v1::RevokeRequest& request) {
  Acknowledge<v1::RevokeResponse>(call)(
      CheckAdministrator(*call, "revoke").and_then([&] { return broker_.Revoke(request); }));
}

}  // namespace tensorlease::daemon
