#include "request_builder.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "messages.h"
#include "wire.h"

namespace tensorlease::internal {
namespace {

// Up to this, copying bytes through the socket costs less than a lease does.
constexpr std::size_t kInlineBytes = 4096;
// Thousands of waiting requests with a lease each would use up the daemon's memory and descriptors.
constexpr std::size_t kManyRequests = 256;
constexpr std::size_t kInlineBytesAmongMany = std::size_t{16} << 10U;
// Copying this much costs less than the calls that keeping a lease would bring.
constexpr std::size_t kAlwaysCopied = std::size_t{64} << 10U;
// A result may keep a lease of up to this many times its size.
constexpr std::size_t kWorstWaste = 4;

struct ParameterWriter {
  v1::Parameter& wire;

  void operator()(bool value) const { wire.set_bool_value(value); }
  void operator()(std::int64_t value) const { wire.set_int_value(value); }
  void operator()(double value) const { wire.set_double_value(value); }
  void operator()(const std::string& value) const { wire.set_string_value(value); }
};

}  // namespace

RequestBuilder::RequestBuilder(std::shared_ptr<Session> session, const ModelState& model,
                               const InferOptions& options, Deadline deadline)
    : session(std::move(session)),
      deadline(deadline),
      cancel(options.cancel),
      cuda_stream(options.cuda_stream) {
  message.set_session(this->session->token());
  message.set_model(model.name);
  // Setting a string allocates, even if it is empty.
  if (!model.version.empty()) {
    message.set_version(model.version);
  }
  if (!options.id.empty()) {
    message.set_id(options.id);
  }
  if (!options.traceparent.empty() || !options.tracestate.empty()) {
    message.set_traceparent(options.traceparent);
    message.set_tracestate(options.tracestate);
  }
  // With this, the daemon never makes a lease for outputs, which we would have to track.
  message.set_inline_limit(std::numeric_limits<std::uint64_t>::max());
  message.set_split(options.split);
  message.set_priority(options.priority);
  message.set_sequence_end(options.sequence_end);
  if (options.queue_timeout != kForever) {
    message.set_queue_timeout_us(
        std::max<std::uint64_t>(Deadline::Microseconds(options.queue_timeout), 1));
  }
  for (const auto& [name, value] : options.parameters) {
    std::visit(ParameterWriter{(*message.mutable_parameters())[name]}, value);
  }
  for (const auto& [name, value] : options.headers) {
    (*message.mutable_headers())[name] = value;
  }
}

void RequestBuilder::Use(const Hold& hold, const Access& access, v1::Slice& slice) {
  slice.set_lease_id(access.lease);
  slice.set_offset(access.offset);
  slice.set_byte_size(access.byte_size);
  memory.accesses.push_back(access);
  memory.holds.push_back(hold);
}

void RequestBuilder::AddInput(const std::string& name, const Tensor& tensor) {
  const TensorState& state = *StateOf(tensor);
  v1::Tensor& input = *message.add_inputs();
  input.set_name(name);
  input.set_datatype(ToWire(state.datatype));
  input.mutable_shape()->Add(state.shape.begin(), state.shape.end());
  if (state.byte_size > 0 && state.IsIn(session->pins())) {
    memory.inputs_in_place.push_back({.tensor = tensor, .access_index = memory.accesses.size()});
    Use(state.lease, state.ToAccess(/*writes=*/false), *input.mutable_slice());
  } else {
    input.set_data(InlineBytes(state));
  }
}

std::string RequestBuilder::InlineBytes(const TensorState& input) const {
  const Extent elements = input.Reach(/*writes=*/false, deadline, cancel);
  if (input.gpu != nullptr) {
    input.gpu->AwaitStream(cuda_stream);
  }
  return BytesOf(elements);
}

void RequestBuilder::AddOutputs(const std::vector<RequestedOutput>& wanted,
                                const v1::Layout& layout, const std::vector<Hold>& parts) {
  if (wanted.empty()) {
    for (const v1::LayoutTensor& planned : layout.outputs()) {
      AddOutput({.name = planned.name()}, &planned, parts);
    }
  }
  for (const RequestedOutput& output : wanted) {
    const auto planned = std::ranges::find(layout.outputs(), output.name, &v1::LayoutTensor::name);
    AddOutput(output, planned == layout.outputs().end() ? nullptr : &*planned, parts);
  }
}

void RequestBuilder::AddOutput(const RequestedOutput& wanted, const v1::LayoutTensor* planned,
                               const std::vector<Hold>& parts) {
  v1::RequestedOutput& output = *message.add_outputs();
  output.set_name(wanted.name);
  output.set_classification(wanted.classification);
  if (wanted.into) {
    const TensorState& room = *StateOf(wanted.into);
    if (!room.IsIn(session->pins())) {
      throw Refusal(Reason::kLeaseUnknown,
                    "the room for the output " + Quoted(wanted.name) +
                        " must lie in one of this client's leases",
                    wanted.name);
    }
    Use(room.lease, room.ToAccess(/*writes=*/true), *output.mutable_slice());
  } else if (planned != nullptr && HasRoom(*planned) && wanted.classification == 0) {
    const Hold& part = parts.at(planned->part());
    Use(part,
        {.lease = part->info.id,
         .offset = planned->slice().offset(),
         .byte_size = planned->slice().byte_size(),
         .writes = true},
        *output.mutable_slice());
  }
}

void RequestBuilder::CopyOverwrittenInputs() {
  std::size_t next = 0;
  for (v1::Tensor& input : *message.mutable_inputs()) {
    if (!input.has_slice()) {
      continue;
    }
    auto& [tensor, access_index] = memory.inputs_in_place.at(next++);
    Access& read = memory.accesses.at(access_index);
    if (std::ranges::none_of(memory.accesses, [&read](const Access& other) {
          return other.lease == read.lease && Conflict(other, read);
        })) {
      continue;
    }
    const TensorState& state = *StateOf(tensor);
    const Hold lease = LeaseOn(state.gpu, state.byte_size, state.byte_size > kMostInlineBytes);
    if (!lease) {
      input.set_data(InlineBytes(state));
      continue;
    }
    tensor = CopyInto(lease, 0, state);
    read = StateOf(tensor)->ToAccess(/*writes=*/false);
    input.mutable_slice()->set_lease_id(read.lease);
    input.mutable_slice()->set_offset(read.offset);
    memory.holds.push_back(lease);
  }
}

Tensor RequestBuilder::CopyInto(const Hold& lease, std::uint64_t offset,
                                const TensorState& input) const {
  const Extent elements = input.Reach(/*writes=*/false, deadline, cancel);
  if (input.gpu != nullptr) {
    input.gpu->AwaitStream(cuda_stream);
  }
  TensorState staged = InLease(lease, offset, input.byte_size, input.datatype, input.shape);
  CopyBytes(staged.extent(), elements);
  return MakeTensor(std::move(staged));
}

bool RequestBuilder::NeedsOutputRoom() const {
  if (encoded_tensors) {
    return encoded_tensors->needs_output_room;
  }
  return message.outputs().empty() ||
         !std::ranges::all_of(message.outputs(), &v1::RequestedOutput::has_slice);
}

bool RequestBuilder::IsWorthALease(std::uint64_t byte_size) const {
  return byte_size > kInlineBytesAmongMany ||
         (byte_size > kInlineBytes &&
          session->connection().Count(CallKind::kRequest) < kManyRequests);
}

Hold RequestBuilder::LeaseScratch(std::size_t input_bytes, RoomEstimate estimate, bool must_fit) {
  room_estimate = std::move(estimate);
  const std::uint64_t room = room_estimate ? room_estimate->load() : 0;
  Hold lease =
      IsWorthALease(room) ? LeaseOn(nullptr, input_bytes + room, /*must_fit=*/false) : nullptr;
  if (lease) {
    Use(lease, {.lease = lease->info.id, .offset = input_bytes, .byte_size = room, .writes = true},
        *message.mutable_output_room());
    copy_below = std::max(kAlwaysCopied, (input_bytes + room) / kWorstWaste);
    return lease;
  }
  return input_bytes > 0 ? LeaseOn(nullptr, input_bytes, must_fit) : nullptr;
}

Hold RequestBuilder::LeaseOn(const Gpu* gpu, std::size_t byte_size, bool must_fit) {
  LeaseAllocator& leases = session->leases();
  const v1::Placement where =
      ToWire(gpu != nullptr ? Placement{Memory::kCuda, gpu->uuid()} : Placement{});
  if (!must_fit) {
    return leases.AcquireIfFree(byte_size, where, deadline, memory.claim);
  }
  // A request that has a claim already would wait for itself.
  return gpu != nullptr || memory.claim
             ? leases.AcquireScratch(byte_size, where, deadline)
             : leases.AcquireInTurn(byte_size, deadline, cancel, memory.claim);
}

}  // namespace tensorlease::internal
