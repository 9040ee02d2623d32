// Relays a request in Triton's own API. The daemon manages its memory and its sequence, and Triton
// validates the rest and supplies the error texts.
#pragma once

#include <memory>
#include <optional>

#include "api/inference.h"
#include "api/triton/output_room.h"
#include "api/triton/translation.h"

namespace tensorlease::daemon {

struct RelayFailure {
  GrpcStatus status;
  // False if the request was refused before the model ran.
  bool reached_model = false;
  Error cause;
};

// Where the answer goes. None of these may call the broker.
struct RelayAnswer {
  using Message = inference::ModelStreamInferResponse;

  // These two are set for a request on a caller's stream. If the model is decoupled, the first runs
  // as the request is sent, and the second gets its responses.
  Task on_decoupled;
  Function<void(Message, Task more)> part;
  // Gets no message if all responses went to `part`.
  Function<void(tl::expected<std::optional<Message>, RelayFailure>)> done;
  // If set, it runs before `done` gets a message that came over HTTP.
  Task on_http;
  // Set if outputs may go to the request's `output_room`.
  std::shared_ptr<OutputRoom> room;
};

// What keeps the requests on a caller's stream to one model in order.
struct StreamOrder {
  std::shared_ptr<SendOrder> order;
  uint64_t channel = 0;
  bool may_use_http = false;
};

std::weak_ptr<Request> SubmitRelayed(InferenceContext& context, const Call& call,
                                     Translation translation, RelayAnswer answer,
                                     StreamOrder stream = {});

}  // namespace tensorlease::daemon
