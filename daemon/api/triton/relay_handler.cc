// The method "Relay", for the Python accelerator. See relay.proto.
#include <absl/hash/hash.h>

#include "api/checks.h"
#include "api/triton/triton_api.h"

namespace tensorlease::daemon {
namespace {

void EndRelayCall(const CallPtr& call, bool streams, relay::RelayResponse last) {
  if (streams) {
    call->Send(std::move(last), [call] { call->EndStream(); });
  } else {
    call->Respond(std::move(last));
  }
}

Result<Headers> HeadersToRelay(const relay::RelayRequest& request, const UpstreamConfig& upstream) {
  if (request.headers().empty()) {
    return Headers();
  }
  v1::InferRequest native;
  *native.mutable_headers() = request.headers();
  return CheckHeaders(native, upstream).map([&] { return CallersHeaders(native); });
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
  Result<Headers> headers = HeadersToRelay(request, context.config.upstream);
  if (!headers) {
    context.broker.NoteTurnedAway(call->Who(), session.token, request.infer().model_name(),
                                  headers.error());
    return Failure(Settled(std::move(headers.error())));
  }
  const bool streams = request.stream() != 0;
  const size_t bytes = request.infer().ByteSizeLong();
  InTritonsTerms<Translation> translated = Translate(
      context.broker, session, {.request = std::move(*request.mutable_infer()), .bytes = bytes},
      std::move(*headers));
  if (!translated) {
    EndRelayCall(call, streams, AsRelayed(translated.error()));
    return {};
  }
  AddLeases(request, translated->request);
  Asked& asked = translated->asked;
  asked.has_leases = true;
  asked.is_repeatable = request.is_repeatable();
  asked.from_http = request.from_http();
  RelaySink sink = {.done = std::bind_front(EndRelayCall, call, streams)};
  if (streams) {
    asked.channel = ChannelOf(session, request.stream());
    sink.part = [call](relay::RelayResponse part, Task more) {
      call->Send(std::move(part), std::move(more));
    };
  }
  AbandonWith(*call, SubmitRelayed(context, *call, std::move(*translated), std::move(sink)));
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
  auto done = [call](InTritonsTerms<inference::Empty> answer) {
    relay::RelayResponse response;
    if (answer) {
      response.set_region(answer->SerializeAsString());
    }
    call->Respond(answer ? std::move(response) : AsRelayed(answer.error()));
  };
  const relay::RegionCall& region = request.region();
  if (!ServeRegionCall(context.broker, *session, region.method(), call->Who(), region.request(),
                       done)) {
    return Failure(Settled(UnknownMethod(region.method())));
  }
  return {};
}

}  // namespace

void AddRelayMethod(Router& router) {
  router.Add("Relay", HandleRelay);
}

}  // namespace tensorlease::daemon
