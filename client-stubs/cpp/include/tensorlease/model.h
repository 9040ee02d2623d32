#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "tensorlease/datatype.h"
#include "tensorlease/handle.h"
#include "tensorlease/lease.h"
#include "tensorlease/request.h"
#include "tensorlease/sequence.h"

namespace tensorlease {

struct TensorSpec {
  std::string name;
  DataType datatype{};
  // Dimensions that the model leaves open are -1.
  Shape shape;
  // An input that may be left out.
  bool optional = false;
  // Its values are a shape. As an input it has no batch dimension.
  bool is_shape_tensor = false;
};

struct ModelInfo {
  std::string name;
  // Those that are loaded.
  std::vector<std::string> versions;
  std::string platform;
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
  // 0 if the model does not batch.
  std::int32_t max_batch_size = 0;
  // It answers any number of times: use InferStream.
  bool decoupled = false;
  // It takes only steps of sequences: use OpenSequence.
  bool stateful = false;
  // The whole configuration, in the form that Client::LoadModel takes.
  std::string config_json;
};

class Model : public internal::Handle<const internal::ModelState> {
 public:
  using Handle::Handle;

  // The simplest way to infer. Inputs are copied before the call returns, unless they lie in one
  // of this client's leases already. The outputs are yours for good.
  Result Infer(const Tensors& inputs, const InferOptions& options = {}) const;
  Future InferAsync(const Tensors& inputs, const InferOptions& options = {}) const;
  // For a decoupled model.
  Stream InferStream(const Tensors& inputs, const InferOptions& options = {}) const;

  // The fastest way: memory to produce the inputs in, and to read the outputs from. If there is no
  // room, both queue for it for up to `wait`.
  Io Lease(const Layout& layout = {}, Duration timeout = kForever, Duration wait = {}) const;
  Ring LeaseRing(std::size_t slots, const Layout& layout = {}, Duration timeout = kForever,
                 Duration wait = {}) const;

  // For a stateful model. Nothing is sent until the first step.
  Sequence OpenSequence(const SequenceOptions& options = {}) const;

  // The model as it is now.
  ModelInfo Describe(Duration timeout = kForever) const;
  // Triton's own document, as JSON.
  std::string Statistics(Duration timeout = kForever) const;
};

}  // namespace tensorlease
