// The checks of a request that need neither a model nor any state.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "broker/api_limits.h"
#include "broker/model.h"

namespace tensorlease::daemon {

// `what` names the list in the error, such as "inputs".
Result<> CheckListLength(std::string_view what, int length);
Result<> CheckTensorNames(std::string_view what, std::vector<std::string_view> names);
Result<> CheckModelName(const std::string& model, const std::string& version);
Result<> CheckDimensions(const std::string& tensor, Shape shape);
Result<> CheckSequence(const v1::Sequence& sequence);

Result<> CheckRequest(const v1::InferRequest& request);
// Checks only what the daemon relies on or what would harm the upstream. Triton checks the rest.
Result<> CheckRelayedRequest(const v1::InferRequest& request);

}  // namespace tensorlease::daemon
