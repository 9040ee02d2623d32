// Builds a request from the caller's tensors. The daemon validates them against the model.
#include <map>

#include "request_builder.h"

namespace tensorlease::internal {
namespace {

// The inputs that are copied to one kind of memory, one after the other.
struct Packed {
  std::size_t byte_size = 0;
  Hold lease{};
  std::size_t next_offset = 0;
};

std::size_t AlignedSize(const TensorState& input) {
  constexpr std::size_t kAlignment = 64;
  constexpr std::size_t kGpuAlignment = 256;
  const std::size_t alignment = input.gpu != nullptr ? kGpuAlignment : kAlignment;
  return (input.byte_size + alignment - 1) / alignment * alignment;
}

}  // namespace

RequestBuilder PackRequest(const std::shared_ptr<Session>& session, const ModelState& model,
                           const Tensors& inputs, const InferOptions& options, Deadline deadline,
                           bool streaming) {
  RequestBuilder request(session, model, options, deadline);
  const auto needs_copy = [&session](const TensorState& input) {
    return input.byte_size > 0 && !input.IsIn(session->pins());
  };
  Packed on_host;
  std::map<const Gpu*, Packed> on_gpus;
  const auto packed_with = [&](const TensorState& input) -> Packed& {
    return input.gpu != nullptr ? on_gpus[input.gpu] : on_host;
  };
  std::size_t host_bytes = 0;
  std::size_t all_bytes = 0;
  for (const auto& [name, tensor] : inputs) {
    if (const TensorState& input = *StateOf(tensor); needs_copy(input)) {
      packed_with(input).byte_size += AlignedSize(input);
      host_bytes += input.gpu == nullptr ? input.byte_size : 0;
      all_bytes += input.byte_size;
    }
  }

  request.AddOutputs(options.outputs);
  const bool must_fit = all_bytes > kMostInlineBytes;
  const bool goes_inline = !request.IsWorthALease(host_bytes);
  const Hold scratch = request.LeaseScratch(
      goes_inline ? 0 : on_host.byte_size,
      !streaming && request.NeedsOutputRoom() ? model.room : nullptr, must_fit);
  on_host.lease = goes_inline ? nullptr : scratch;
  for (auto& [gpu, packed] : on_gpus) {
    packed.lease = request.LeaseOn(gpu, packed.byte_size, must_fit);
  }

  for (const auto& [name, tensor] : inputs) {
    const TensorState& input = *StateOf(tensor);
    if (!needs_copy(input) || !packed_with(input).lease) {
      request.AddInput(name, tensor);
      continue;
    }
    Packed& packed = packed_with(input);
    request.AddInput(name, request.CopyInto(packed.lease, packed.next_offset, input));
    packed.next_offset += AlignedSize(input);
  }
  if (!options.outputs.empty()) {
    request.CopyOverwrittenInputs();
  }
  if (streaming) {
    request.memory.claim.reset();  // Its reader may be the one who waits.
  }
  return request;
}

}  // namespace tensorlease::internal
