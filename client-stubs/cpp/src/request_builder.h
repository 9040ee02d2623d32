// A request that is being put together: its message, and the memory that the message names.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "deadline.h"
#include "lease_allocator.h"
#include "pin_table.h"
#include "session_keeper.h"
#include "tensor_state.h"
#include "tensorlease/request.h"

namespace tensorlease::internal {

// The memory that a request names.
struct RequestMemory {
  struct Input {
    Tensor tensor;
    std::size_t access_index;
  };

  std::vector<Hold> holds;
  std::vector<Access> accesses;
  std::vector<Input> inputs_in_place;
  LeaseClaim claim;
};

// The daemon takes requests of up to 64 MiB.
inline constexpr std::size_t kMostInlineBytes = std::size_t{63} << 20U;

// The part of a request that names its tensors, in a form that can be sent many times.
struct EncodedTensors {
  std::string bytes;
  std::vector<Access> accesses;
  bool needs_output_room = false;
};

struct RequestBuilder {
  RequestBuilder(std::shared_ptr<Session> session, const ModelState& model,
                 const InferOptions& options, Deadline deadline);

  // Refers to a tensor in place if it is in one of the session's leases, or else sends it inline.
  void AddInput(const std::string& name, const Tensor& tensor);
  // Asks for the `wanted` outputs, or else all of the layout's. Each goes where the caller said,
  // or else in its room in `parts`, if it has any.
  void AddOutputs(const std::vector<RequestedOutput>& wanted,
                  const v1::Layout& layout = v1::Layout::default_instance(),
                  const std::vector<Hold>& parts = {});
  // Moves each input that an output would overwrite to a cached lease, or else inline.
  void CopyOverwrittenInputs();
  // Copies a tensor into a lease that nothing else uses.
  Tensor CopyInto(const Hold& lease, std::uint64_t offset, const TensorState& input) const;
  // Whether any output has no slice of its own.
  bool NeedsOutputRoom() const;
  // Whether that many bytes are better off in a lease than in the request or its reply.
  bool IsWorthALease(std::uint64_t byte_size) const;
  // Leases host memory for `input_bytes` of inputs, followed by room for the outputs if they are
  // expected to be large. Returns null if neither is needed, or if there is no room and the inputs
  // can go inline.
  Hold LeaseScratch(std::size_t input_bytes, RoomEstimate estimate, bool must_fit = false);
  // Leases memory on a GPU or the host. Returns null if there is no room, unless it must fit.
  Hold LeaseOn(const Gpu* gpu, std::size_t byte_size, bool must_fit);

  std::shared_ptr<Session> session;
  v1::InferRequest message;
  Deadline deadline;
  std::stop_token cancel;
  void* cuda_stream = nullptr;

  RequestMemory memory;
  // If set, `message` names no tensors itself.
  std::shared_ptr<const EncodedTensors> encoded_tensors;

  // The reply updates this. Outputs in `message.output_room` of under `copy_below` bytes are copied
  // out, so that a small result which the caller keeps does not keep a large lease.
  RoomEstimate room_estimate;
  std::size_t copy_below = 0;

  // For Io::Infer: how many of the first holds are the Io's, its request counter, and this
  // request's count.
  std::size_t own_parts = 0;
  RoundCounter rounds;
  std::uint64_t round = 0;

  // For a step of a sequence: its order, whether earlier steps may not have reached the daemon yet,
  // and the callbacks for its number and its end.
  std::shared_ptr<CallOrder> order;
  bool in_order = false;
  std::function<void(std::uint64_t number)> on_send;
  std::function<void(const std::optional<Error>&)> on_finish;

 private:
  std::string InlineBytes(const TensorState& input) const;
  void Use(const Hold& hold, const Access& access, v1::Slice& slice);
  void AddOutput(const RequestedOutput& wanted, const v1::LayoutTensor* planned,
                 const std::vector<Hold>& parts);
};

// Makes the request of a plain inference, a step or a stream from the caller's tensors.
RequestBuilder PackRequest(const std::shared_ptr<Session>& session, const ModelState& model,
                           const Tensors& inputs, const InferOptions& options, Deadline deadline,
                           bool streaming = false);

}  // namespace tensorlease::internal
