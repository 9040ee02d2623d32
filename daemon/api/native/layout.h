// Computes the offsets and sizes of a request's tensors, so that no client has to.
#pragma once

#include "api/outputs.h"

namespace tensorlease::daemon {

// The slices name no lease yet.
Result<v1::Layout> PlanLayout(const v1::LayoutSpec& spec, const Model& model);

}  // namespace tensorlease::daemon
