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
  // Variable dimensions are -1.
  Shape shape;
  // An input that may be left out.
  bool optional = false;
  // Its values are a shape. As an input it has no batch dimension.
  bool is_shape_tensor = false;
};

struct ModelInfo {
  std::string name;
  // The versions that are loaded.
  std::vector<std::string> versions;
  std::string platform;
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
  // 0 if the model does not batch.
  std::int32_t max_batch_size = 0;
  // Whether it returns a stream of responses. If so, use InferStream.
  bool decoupled = false;
  // Whether it accepts only steps of sequences. If so, use OpenSequence.
  bool stateful = false;
  // The whole configuration, in the form that Client::LoadModel takes.
  std::string config_json;
};

class Model : public internal::Handle<const internal::ModelState> {
 public:
  using Handle::Handle;

  // The simplest way to run the model. Inputs are copied before the call returns, unless they are
  // already in one of this client's leases. Those of up to 4,096 bytes in total are sent inline,
  // and larger ones through a pooled lease. You may keep the outputs.
  Result Infer(const Tensors& inputs, const InferOptions& options = {}) const;
  Future InferAsync(const Tensors& inputs, const InferOptions& options = {}) const;
  // For a decoupled model.
  Stream InferStream(const Tensors& inputs, const InferOptions& options = {}) const;

  // The fastest way: leases memory in which to write the inputs and read the outputs. If memory is
  // short, these wait up to `wait`. They may reuse the old layout for a second or two after a
  // reload.
  Io Lease(const Layout& layout = {}, Duration timeout = kForever, Duration wait = {}) const;
  Ring LeaseRing(std::size_t slots, const Layout& layout = {}, Duration timeout = kForever,
                 Duration wait = {}) const;

  // For a stateful model. Nothing is sent until the first step.
  Sequence OpenSequence(const SequenceOptions& options = {}) const;

  // Asks for the model's current description.
  ModelInfo Describe(Duration timeout = kForever) const;
  // Triton's statistics for this model, as JSON.
  std::string Statistics(Duration timeout = kForever) const;
};

}  // namespace tensorlease
