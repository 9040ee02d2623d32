// What a model's configuration says, as far as the daemon relies on it.
#pragma once

#include <memory>
#include <string>

#include "broker/model.h"
#include "inference/inference.pb.h"
#include "inference/model_control.pb.h"
#include "upstream/grpc/client.h"

namespace tensorlease::daemon {

inference::ModelName NameModel(const std::string& name, const std::string& version = "");

// For an ensemble, without its steps.
Model DescribeModel(const inference::ModelConfig& config,
                    const inference::ModelMetadataResponse& metadata);

// Asks Triton for a model's configuration and metadata, and then for the configuration of each
// step.
void LookUpModel(GrpcClient& client, const inference::ModelName& name,
                 Done<std::shared_ptr<const Model>> done);

}  // namespace tensorlease::daemon
