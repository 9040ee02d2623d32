// What a model's configuration says, as far as the daemon relies on it.
#pragma once

#include "broker/model.h"
#include "inference/inference.pb.h"
#include "inference/model_control.pb.h"

namespace tensorlease::daemon {

// For an ensemble, without its steps.
Model DescribeModel(const inference::ModelConfig& config,
                    const inference::ModelMetadataResponse& metadata);

// Adds one step's state to its ensemble. `step` is null if its configuration could not be read.
void AddStep(const inference::ModelConfig* step, Model& ensemble);

}  // namespace tensorlease::daemon
