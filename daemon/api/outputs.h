#pragma once

#include <cstdint>

#include "base/result.h"
#include "broker/request/job.h"

namespace tensorlease::daemon {

// Fills in the size of the reply. What the model declares is only a hint.
void GuessReplySize(const v1::InferRequest& request, const Model& model, Plan& plan);

// Unset if the declaration leaves it open.
std::optional<uint64_t> DeclaredByteSize(const v1::InferRequest& request, const Model& model,
                                         const v1::TensorSpec& output);

// Gives the outputs that went to a region their slices: exact for fixed types, and the whole room
// for BYTES, which have yet to be measured.
Result<> BindOutputs(const v1::InferRequest& request, v1::InferResponse& response);

}  // namespace tensorlease::daemon
