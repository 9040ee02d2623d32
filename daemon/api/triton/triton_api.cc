// The two ways in: gRPC, and the method "Relay" of relay.proto.
#include "api/triton/triton_api.h"

#include <absl/hash/hash.h>

#include "api/checks.h"
#include "api/transport/session_anchor.h"

namespace tensorlease::daemon {
namespace {

void EndGrpcCall(const GrpcCallPtr& call, relay::RelayResponse answer) {
  if (answer.has_failure()) {
    call->FinishWith({answer.failure().code(), answer.failure().text()});
  } else if (answer.has_infer()) {
    call->Respond(std::move(*answer.mutable_infer()));
  } else {
    // This message declares no fields, so protobuf preserves all of them as unknown fields.
    inference::Empty any;
    any.ParseFromString(answer.region());
    call->Respond(std::move(any));
  }
}

void ServeInfer(ApiContext& context, const GrpcCallPtr& call,
                InTritonsTerms<RelayedRequest> parsed) {
  if (call->IsOver()) {
    return;
  }
  if (!parsed) {
    context.broker.NoteTurnedAway(call->Who(), "", "",
                                  MakeError(v1::REASON_INVALID_REQUEST, parsed.error().text));
    call->FinishWith(parsed.error());
  } else if (const auto translated = Translate(context, *call, *parsed); !translated) {
    call->FinishWith(translated.error());
  } else {
    RelaySink sink = {.done = std::bind_front(EndGrpcCall, call)};
    AbandonWith(*call, SubmitRelayed(context, *call, std::move(*parsed), std::move(sink)));
  }
}

void ServeFirstMessage(ApiContext& context, const std::string& method, const GrpcCallPtr& call,
                       std::optional<std::string> message) {
  const Result<const Session*> session = call->From().CheckRoom(kMostRelayedBytes).and_then([&] {
    return SessionOfProcess(context, call->From());
  });
  if (!session) {
    if (method == "ModelInfer") {
      context.broker.NoteTurnedAway(call->Who(), "", "", session.error());
    }
    call->TurnAway(session.error());
    return;
  }
  std::string request = std::move(message).value_or("");
  call->Hold(kCallBytes + request.size());
  if (method == "ModelInfer") {
    ParseInferRequest(context.loop, std::move(request),
                      std::bind_front(ServeInfer, std::ref(context), call));
  } else if (!ServeRegionCall(context.broker, **session, call->Who(), method, request,
                              std::bind_front(EndGrpcCall, call))) {
    PassThrough(context.triton, method, call, std::move(request));
  }
}

void EndRelayCall(const CallPtr& call, bool streams, relay::RelayResponse last) {
  if (streams) {
    call->Send(std::move(last), [call] { call->EndStream(); });
  } else {
    call->Respond(std::move(last));
  }
}

void AddLeases(const relay::RelayRequest& request, v1::InferRequest& translated) {
  for (int index = 0; index < translated.inputs_size(); ++index) {
    const auto leased = request.leased_inputs().find(index);
    if (leased != request.leased_inputs().end() && translated.inputs(index).has_data()) {
      *translated.mutable_inputs(index)->mutable_slice() = leased->second;
    }
  }
  if (request.has_output_room()) {
    *translated.mutable_output_room() = request.output_room();
  }
}

// Makes it even like any stream's channel, and sets the top bit to avoid the numbered gRPC streams.
uint64_t ChannelOf(const Session& session, uint64_t stream) {
  const uint64_t hash = absl::Hash<std::pair<uint64_t, uint64_t>>()({Number(session.id), stream});
  return (hash << 1) | (uint64_t{1} << 63);
}

Result<> RelayInference(ApiContext& context, const CallPtr& call, const Session& session,
                        relay::RelayRequest& request) {
  v1::InferRequest with_headers;
  *with_headers.mutable_headers() = request.headers();
  if (const Result<> checked = CheckHeaders(with_headers, context.config.upstream); !checked) {
    context.broker.NoteTurnedAway(call->Who(), session.token, request.infer().model_name(),
                                  checked.error());
    return Failure(Settled(checked.error()));
  }
  const bool streams = request.stream() != 0;
  const size_t bytes = request.infer().ByteSizeLong();
  RelayedRequest relayed = {.original = std::move(*request.mutable_infer()),
                            .original_bytes = bytes,
                            .headers = CallersHeaders(with_headers),
                            .has_leases = true,
                            .is_repeatable = request.is_repeatable(),
                            .from_http = request.from_http(),
                            .channel = streams ? ChannelOf(session, request.stream()) : 0};
  RelaySink sink = {.done = std::bind_front(EndRelayCall, call, streams)};
  if (const auto translated = Translate(context.broker, session, relayed); !translated) {
    sink.done(AsRelayed(Forward(translated)));
    return {};
  }
  AddLeases(request, relayed.native);
  if (streams) {
    sink.part = std::bind_front(&Call::Send<relay::RelayResponse>, call);
  }
  AbandonWith(*call, SubmitRelayed(context, *call, std::move(relayed), std::move(sink)));
  return {};
}

Result<> HandleRelay(ApiContext& context, const CallPtr& call, relay::RelayRequest& request) {
  const Session* session = context.broker.FindSession(request.session());
  if (session == nullptr || session->caller.uid != call->Who().uid) {
    return Failure(Settled(MakeError(v1::REASON_SESSION_UNKNOWN, "the session is not known")));
  }
  if (request.has_infer()) {
    return RelayInference(context, call, *session, request);
  }
  const relay::RegionCall& region = request.region();
  if (!ServeRegionCall(context.broker, *session, call->Who(), region.method(), region.request(),
                       std::bind_front(EndRelayCall, call, /*streams=*/false))) {
    return Failure(Settled(UnknownMethod(region.method())));
  }
  return {};
}

}  // namespace

void ServeTritonApi(ApiContext& context, const std::string& method, const GrpcCallPtr& call) {
  // Accept messages as large as Triton does.
  call->SetLimits(
      {.message_bytes = std::numeric_limits<int32_t>::max(), .held_bytes = kMostRelayedBytes});
  if (method == "ModelStreamInfer") {
    ServeInferStream(context, call);
  } else {
    call->Receive(std::bind_front(ServeFirstMessage, std::ref(context), method, call));
  }
}

void AddRelayMethod(Router& router) {
  router.Add("Relay", HandleRelay);
}

}  // namespace tensorlease::daemon
