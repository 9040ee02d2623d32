#include "tensorlease/model.h"

#include <utility>

#include "draft.h"
#include "flight.h"
#include "io.h"
#include "wire.h"

namespace tensorlease {
namespace {

using internal::Deadline;
using internal::Flight;
using internal::ModelState;
using internal::Stage;

std::vector<TensorSpec> ReadSpecs(const google::protobuf::RepeatedPtrField<v1::TensorSpec>& specs) {
  std::vector<TensorSpec> tensors;
  for (const v1::TensorSpec& spec : specs) {
    tensors.push_back({.name = spec.name(),
                       .datatype = internal::FromWire(spec.datatype()),
                       .shape = internal::FromWire(spec.shape()),
                       .optional = spec.optional(),
                       .is_shape_tensor = spec.is_shape_tensor()});
  }
  return tensors;
}

}  // namespace

Result Model::Infer(const Tensors& inputs, const InferOptions& options) const {
  const ModelState& model = *StateOf(*this);
  return Flight::Run(Stage(model.connection->session(), model, inputs, options));
}

Future Model::InferAsync(const Tensors& inputs, const InferOptions& options) const {
  const ModelState& model = *StateOf(*this);
  return Flight::Start(model.connection,
                       Stage(model.connection->session(), model, inputs, options));
}

Stream Model::InferStream(const Tensors& inputs, const InferOptions& options) const {
  const ModelState& model = *StateOf(*this);
  return Flight::StartStream(
      model.connection,
      Stage(model.connection->session(), model, inputs, options, /*streaming=*/true),
      options.window);
}

Io Model::Lease(const Layout& layout, Duration timeout) const {
  const Deadline deadline(timeout);
  internal::Blueprint blueprint(StateOf(*this), layout, deadline);
  std::vector<internal::Hold> parts = blueprint.LeaseParts(deadline);
  return Io(std::make_shared<internal::IoState>(std::move(blueprint), std::move(parts)));
}

ModelInfo Model::Describe(Duration timeout) const {
  const ModelState& model = *StateOf(*this);
  const v1::DescribeModelResponse response = model.connection->session()->catalogue().Describe(
      model.name, model.version, Deadline(timeout));
  const v1::ModelInfo& info = response.model();
  return {.name = info.name(),
          .versions = {info.versions().begin(), info.versions().end()},
          .platform = info.platform(),
          .inputs = ReadSpecs(info.inputs()),
          .outputs = ReadSpecs(info.outputs()),
          .max_batch_size = info.max_batch_size(),
          .decoupled = info.decoupled(),
          .stateful = info.stateful(),
          .config_json = response.config_json()};
}

std::string Model::Statistics(Duration timeout) const {
  const ModelState& model = *StateOf(*this);
  v1::GetModelStatisticsRequest request;
  request.set_model(model.name);
  request.set_version(model.version);
  request.set_timeout_us(Deadline(timeout).TimeoutUs());
  return model.connection->session()
      ->Call<v1::GetModelStatisticsResponse>("GetModelStatistics", request)
      .statistics_json();
}

}  // namespace tensorlease
