// Computes the offsets and sizes of a request's tensors, so that no client has to.
#pragma once

#include "api/placing.h"

namespace tensorlease::daemon {

// The checks that need no model.
Result<> CheckLayoutSpec(const v1::LayoutSpec& spec);
Result<> CheckPlacement(const v1::Placement& placement);

// The slices name no lease yet.
Result<v1::Layout> PlanLayout(const v1::LayoutSpec& spec, const Model& model);

}  // namespace tensorlease::daemon
