#include "api/triton/relay_handler.h"

#include <absl/hash/hash.h>

#include "api/native/headers.h"
#include "api/triton/output_room.h"
#include "api/triton/region_calls.h"

namespace tensorlease::daemon {
namespace {

relay::RelayResponse AsRelayed(const GrpcStatus& status) {
  relay::RelayResponse response;
  response.mutable_failure()->set_code(status.code);
  response.mutable_failure()->set_text(status.text);
  return response;
}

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

RelayAnswer AnswerTo(const CallPtr& call, bool streams, const std::shared_ptr<OutputRoom>& room) {
  const auto over_http = std::make_shared<bool>(false);
  RelayAnswer answer = {.on_http = [over_http] { *over_http = true; }, .room = room};
  answer.done = [call, streams, room, over_http](auto last) {
    relay::RelayResponse response;
    if (!last) {
      response = AsRelayed(last.error().status);
      *response.mutable_failure()->mutable_cause() = std::move(last.error().cause);
    } else if (*last) {
      *response.mutable_infer() = std::move(*last->value().mutable_infer_response());
      response.mutable_leased_outputs()->insert(room->Placed().begin(), room->Placed().end());
      response.set_output_room_wanted(room->Wanted());
      response.set_went_over_http(*over_http);
    }
    EndRelayCall(call, streams, std::move(response));
  };
  if (streams) {
    answer.on_decoupled = [call] {
      relay::RelayResponse response;
      response.set_is_decoupled(true);
      call->Send(std::move(response), [] {});
    };
    answer.part = [call](RelayAnswer::Message part, Task more) {
      relay::RelayResponse response;
      *response.mutable_part() = std::move(part);
      call->Send(std::move(response), std::move(more));
    };
  }
  return answer;
}

}  // namespace

RelayHandler::RelayHandler(Router& router, InferenceContext& context) : context_(context) {
  router.Add("Relay", this, &RelayHandler::Relay);
}

void RelayHandler::Relay(const CallPtr& call, relay::RelayRequest& request) {
  const Session* session = context_.broker.FindSession(request.session());
  if (session == nullptr || session->caller.uid != call->Who().uid) {
    call->TurnAway(MakeError(v1::REASON_SESSION_UNKNOWN, "the session is not known"));
    return;
  }
  if (request.has_infer()) {
    Infer(call, *session, request);
    return;
  }
  auto done = [call](InTritonsTerms<inference::Empty> answer) {
    relay::RelayResponse response;
    if (answer) {
      response.set_region(answer->SerializeAsString());
    }
    call->Respond(answer ? std::move(response) : AsRelayed(answer.error()));
  };
  const relay::RegionCall& region = request.region();
  if (!ServeRegionCall(context_.broker, *session, region.method(), call->Who(), region.request(),
                       done)) {
    call->TurnAway(UnknownMethod(region.method()));
  }
}

void RelayHandler::Infer(const CallPtr& call, const Session& session,
                         relay::RelayRequest& request) {
  Result<Headers> headers = HeadersToRelay(request, context_.config.upstream);
  if (!headers) {
    context_.broker.NoteTurnedAway(call->Who(), session.token, request.infer().model_name(),
                                   headers.error());
    call->TurnAway(std::move(headers.error()));
    return;
  }
  const bool streams = request.stream() != 0;
  const size_t bytes = request.infer().ByteSizeLong();
  InTritonsTerms<Translation> translated = Translate(
      context_.broker, session, {.request = std::move(*request.mutable_infer()), .bytes = bytes},
      std::move(*headers));
  if (!translated) {
    EndRelayCall(call, streams, AsRelayed(translated.error()));
    return;
  }
  AddLeases(request, translated->request);
  translated->asked.from_http = request.from_http();
  StreamOrder order =
      streams ? OrderFor(session, request.stream(), translated->request.model()) : StreamOrder();
  const auto room = std::make_shared<OutputRoom>(declarations_, request.is_repeatable());
  AbandonWith(*call, SubmitRelayed(context_, *call, std::move(*translated),
                                   AnswerTo(call, streams, room), std::move(order)));
}

StreamOrder RelayHandler::OrderFor(const Session& session, uint64_t stream,
                                   const std::string& model) {
  std::erase_if(orders_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<SendOrder>& known = orders_[{session.id, stream, model}];
  std::shared_ptr<SendOrder> order = known.expired() ? std::make_shared<SendOrder>() : known.lock();
  known = order;
  // Make it even like any stream's channel, and set the top bit to avoid the numbered gRPC streams.
  const uint64_t hash = absl::Hash<std::pair<uint64_t, uint64_t>>()({Number(session.id), stream});
  return {.order = std::move(order), .channel = (hash << 1) | (uint64_t{1} << 63)};
}

}  // namespace tensorlease::daemon
