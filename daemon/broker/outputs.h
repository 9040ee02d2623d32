// From the upstream's reply to the client's response.
#pragma once

#include <cstdint>
#include <memory>

#include "base/result.h"
#include "broker/lessor.h"
#include "broker/model.h"

namespace tensorlease::daemon {

bool HasInlineOutputs(const v1::InferRequest& request);
// What the model declares is only a hint.
uint64_t GuessInlineOutputBytes(const v1::InferRequest& request, const Model& model);

// From the backend's order to the request's, or else the model's.
void SortOutputs(const v1::InferRequest& request, const Model& model, v1::InferResponse& response);

// Gives the outputs that went to a region their slices: exact for fixed types, and the whole room
// for BYTES, which have yet to be measured.
Result<> BindOutputs(const v1::InferRequest& request, v1::InferResponse& response);

// Moves the inline outputs that exceed the limit to a new lease. If none can be had they stay
// inline, since the model must not run twice. Calls `done` at once if there is nothing to move.
void SpillOutputs(Lessor& lessor, const std::shared_ptr<Session>& owner, uint64_t inline_limit,
                  v1::InferResponse& response, Task done);

}  // namespace tensorlease::daemon
