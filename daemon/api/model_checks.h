// The checks of a request against its model.
#pragma once

#include "base/result.h"
#include "broker/model.h"

namespace tensorlease::daemon {

// Carries the number of rows from one tensor of a request to the next.
struct BatchRows {
  bool may_split = false;
  std::optional<int64_t> rows;
};

Result<> CheckShape(const Model& model, const v1::TensorSpec& spec, Shape shape, BatchRows& batch);
// Fails, with the reason, if a request to this model cannot be split into batches.
Result<> CheckMaySplit(const Model& model);

// Checks all but the lengths of strings in slices, which have to be read first.
Result<> CheckAgainstModel(const v1::InferRequest& request, const Model& model, bool streaming);

// Triton crashes if it classifies a BYTES output, so even relayed requests get this check.
Result<> CheckClassifications(const v1::InferRequest& request, const Model& model);

// Puts a checked request in the form that the upstream needs: types are filled in, slices of
// fixed-size inputs are exact, and empty inputs are inline, as older Tritons refuse empty slices.
void NormaliseRequest(v1::InferRequest& request, const Model& model);

}  // namespace tensorlease::daemon
