#include "api/native/handlers.h"

#include <functional>
#include <tuple>

#include "api/checks.h"
#include "api/native/layout.h"
#include "api/transport/session_anchor.h"

namespace tensorlease::daemon {
namespace {

template <typename Response>
void RespondOrFail(const CallPtr& call, Result<Response> result) {
  result ? call->Respond(std::move(*result)) : call->Fail(result.error());
}

// Ends the call with a response that has no fields, or with the error.
template <typename Response>
Done<> Acknowledge(const CallPtr& call) {
  return [call](const Result<>& done) { RespondOrFail(call, done.map([] { return Response(); })); };
}

// Plans the layout with a fresh description of its model, or else fails the call.
void PlanAfresh(Triton& triton, const CallPtr& call, const v1::LayoutSpec& spec, const auto& then) {
  triton.catalogue.Fetch(spec.model(), spec.version(), [call, spec, then](const auto& model) {
    Result<v1::Layout> layout = model ? PlanLayout(spec, **model) : Forward(model);
    layout ? then(std::move(*layout)) : call->Fail(layout.error());
  });
}

void AddLayout(v1::Layout layout, v1::LeaseResponse& response) {
  for (auto* tensors : {layout.mutable_inputs(), layout.mutable_outputs()}) {
    for (v1::LayoutTensor& tensor : *tensors) {
      if (tensor.has_slice()) {
        tensor.mutable_slice()->set_lease_id(response.leases(static_cast<int>(tensor.part())).id());
      }
    }
  }
  *response.mutable_layout() = std::move(layout);
}

std::function<bool()> GivenUp(CallPtr call) {
  return [call = std::move(call)] { return call->IsOver(); };
}

// The layout has no parts if the request is for a plain size.
void LeaseWith(ApiContext& context, const CallPtr& call, const v1::LeaseRequest& request,
               v1::Layout layout) {
  std::vector<v1::LayoutPart> parts(layout.parts().begin(), layout.parts().end());
  auto done = [&context, call, token = request.session(),
               layout = std::move(layout)](Result<v1::LeaseResponse> leased) {
    if (leased && call->IsOver()) {
      // The client will never learn of these leases, so release them.
      for (const v1::LeaseInfo& lease : leased->leases()) {
        context.loop.Soon([&context, caller = call->Who(), token, id = lease.id()] {
          std::ignore = context.broker.Release(caller, token, id);
        });
      }
    } else if (leased && !layout.parts().empty()) {
      AddLayout(layout, *leased);
    }
    RespondOrFail(call, std::move(leased));
  };
  context.broker.Lease(call->Who(), request, GivenUp(call), std::move(done), std::move(parts));
}

Result<> HandleLease(ApiContext& context, const CallPtr& call, const v1::LeaseRequest& request) {
  RETURN_IF_ERROR(CheckLeaseRequest(request));
  if (request.has_layout()) {
    PlanAfresh(context.triton, call, request.layout(),
               std::bind_front(LeaseWith, std::ref(context), call, request));
  } else {
    LeaseWith(context, call, request, {});
  }
  return {};
}

Result<> HandlePlanLayout(ApiContext& context, const CallPtr& call,
                          const v1::PlanLayoutRequest& request) {
  const v1::LayoutSpec& spec = request.layout();
  RETURN_IF_ERROR(CheckLayoutSpec(spec));
  const auto respond = [call](v1::Layout planned) {
    v1::PlanLayoutResponse response;
    *response.mutable_layout() = std::move(planned);
    call->Respond(std::move(response));
  };
  const auto known = context.triton.catalogue.Find(spec.model(), spec.version());
  Result<v1::Layout> layout = known != nullptr ? PlanLayout(spec, *known) : Failure(Error());
  layout ? respond(std::move(*layout)) : PlanAfresh(context.triton, call, spec, respond);
  return {};
}

Result<> HandleRelease(ApiContext& context, const CallPtr& call,
                       const v1::ReleaseRequest& request) {
  RETURN_IF_ERROR(context.broker.Release(call->Who(), request.session(), request.lease_id()));
  call->Respond(v1::ReleaseResponse());
  return {};
}

Result<> HandleWrite(ApiContext& context, const CallPtr& call, v1::WriteRequest& request) {
  const v1::Slice slice = SliceOf(request.lease_id(), {request.offset(), request.data().size()});
  auto write = [offset = request.offset(),
                data = std::move(*request.mutable_data())](Backing& backing) mutable {
    // The bytes are freed on the worker too.
    return backing.Write(offset, std::exchange(data, {}));
  };
  return context.broker.Copy(call->Who(), request.session(), slice, Access::kWrite,
                             std::move(write), GivenUp(call), Acknowledge<v1::WriteResponse>(call));
}

Result<> HandleRead(ApiContext& context, const CallPtr& call, const v1::ReadRequest& request) {
  call->AnnounceResponse(std::min(request.slice().byte_size(), kMaxChunkBytes));
  const auto response = std::make_shared<v1::ReadResponse>();
  auto read = [response, slice = request.slice()](const Backing& backing) {
    response->mutable_data()->resize(slice.byte_size());
    return backing.Read(slice.offset(), *response->mutable_data());
  };
  auto done = [call, response](const Result<>& copied) {
    copied ? call->Respond(std::move(*response)) : call->Fail(copied.error());
  };
  return context.broker.Copy(call->Who(), request.session(), request.slice(), Access::kRead,
                             std::move(read), nullptr, std::move(done));
}

Result<> HandleSettle(ApiContext& context, const CallPtr& call, const v1::SettleRequest& request) {
  return context.broker.Settle(call->Who(), request, GivenUp(call),
                               std::bind_front(RespondOrFail<v1::SettleResponse>, call));
}

Result<> HandleEndSequence(ApiContext& context, const CallPtr& call,
                           const v1::EndSequenceRequest& request) {
  RETURN_IF_ERROR(CheckModelName(request.model(), ""));
  RETURN_IF_ERROR(CheckSequence(request.sequence()));
  context.broker.EndSequence(call->Who(), request, Acknowledge<v1::EndSequenceResponse>(call));
  return {};
}

Result<> HandleGetStatus(ApiContext& context, const CallPtr& call,
                         const v1::GetStatusRequest& request) {
  call->Respond(context.report(call->Who(), request.brief()));
  return {};
}

Result<> HandleRevoke(ApiContext& context, const CallPtr& call, const v1::RevokeRequest& request) {
  RETURN_IF_ERROR(CheckAdministrator(*call, "revoke"));
  RETURN_IF_ERROR(context.broker.Revoke(request));
  call->Respond(v1::RevokeResponse());
  return {};
}

}  // namespace

void AddLeaseMethods(Router& router) {
  router.Add("OpenSession", AnchorSession);
  router.Add("Lease", HandleLease);
  router.Add("PlanLayout", HandlePlanLayout);
  router.Add("Release", HandleRelease);
  router.Add("Write", HandleWrite);
  router.Add("Read", HandleRead);
  router.Add("Settle", HandleSettle);
  router.Add("EndSequence", HandleEndSequence);
  router.Add("GetStatus", HandleGetStatus);
  router.Add("Revoke", HandleRevoke);
}

}  // namespace tensorlease::daemon
