#include "tensorlease/model.h"

#include <utility>

#include "io.h"
#include "pending_request.h"
#include "request_builder.h"
#include "wire.h"

namespace tensorlease {
namespace {

using internal::Deadline;
using internal::ModelState;
using internal::PackRequest;
using internal::PendingRequest;
using internal::RequestBuilder;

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

// Packs a request in the model's session, and has `launch` send it.
template <typename Launch>
auto Submit(const ModelState& model, const Tensors& inputs, const InferOptions& options,
            bool streaming, const Launch& launch) {
  const Deadline deadline(options.timeout);
  return model.keeper->InSession(deadline, [&](const auto& session) {
    return launch(PackRequest(session, model, inputs, options, deadline, streaming));
  });
}

}  // namespace

Result Model::Infer(const Tensors& inputs, const InferOptions& options) const {
  return Submit(*StateOf(*this), inputs, options, /*streaming=*/false, PendingRequest::Run);
}

Future Model::InferAsync(const Tensors& inputs, const InferOptions& options) const {
  const ModelState& model = *StateOf(*this);
  return Submit(model, inputs, options, /*streaming=*/false, [&](RequestBuilder request) {
    return PendingRequest::Start(model.keeper, std::move(request));
  });
}

Stream Model::InferStream(const Tensors& inputs, const InferOptions& options) const {
  const ModelState& model = *StateOf(*this);
  return Submit(model, inputs, options, /*streaming=*/true, [&](RequestBuilder request) {
    return PendingRequest::StartStream(model.keeper, std::move(request), options.window);
  });
}

Io Model::Lease(const Layout& layout, Duration timeout, Duration wait) const {
  const Deadline deadline(timeout);
  return StateOf(*this)->keeper->InSession(deadline, [&](const auto& session) {
    internal::LeasePlan plan(StateOf(*this), session, layout, deadline);
    std::vector<internal::Hold> parts = plan.LeaseParts(deadline, Deadline(wait));
    return Io(std::make_shared<internal::IoState>(std::move(plan), std::move(parts)));
  });
}

ModelInfo Model::Describe(Duration timeout) const {
  const ModelState& model = *StateOf(*this);
  const Deadline deadline(timeout);
  const v1::DescribeModelResponse response =
      model.keeper->InSession(deadline, [&](const auto& session) {
        return session->plans().Describe(model.name, model.version, deadline);
      });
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
  return model.keeper
      ->Call<v1::GetModelStatisticsResponse>("GetModelStatistics", request, Deadline(timeout))
      .statistics_json();
}

}  // namespace tensorlease
