#include "draft.h"

#include <algorithm>
#include <utility>

#include "messages.h"
#include "wire.h"

namespace tensorlease::internal {
namespace {

struct ParameterWriter {
  v1::Parameter& wire;

  void operator()(bool value) const { wire.set_bool_value(value); }
  void operator()(std::int64_t value) const { wire.set_int_value(value); }
  void operator()(double value) const { wire.set_double_value(value); }
  void operator()(const std::string& value) const { wire.set_string_value(value); }
};

}  // namespace

Draft::Draft(std::shared_ptr<Session> session, const ModelState& model, const InferOptions& options,
             Deadline deadline)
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
  message.set_priority(options.priority);
  message.set_sequence_end(options.sequence_end);
  if (options.queue_timeout != kForever) {
    message.set_queue_timeout_us(
        std::max<std::uint64_t>(Deadline::Microseconds(options.queue_timeout), 1));
  }
  for (const auto& [name, value] : options.parameters) {
    std::visit(ParameterWriter{(*message.mutable_parameters())[name]}, value);
  }
}

void Draft::Use(const Hold& hold, const Access& access, v1::Slice& slice) {
  slice.set_lease_id(access.lease);
  slice.set_offset(access.offset);
  slice.set_byte_size(access.byte_size);
  footprint.accesses.push_back(access);
  footprint.holds.push_back(hold);
}

void Draft::AddInput(const std::string& name, const Tensor& tensor) {
  const TensorState& state = *StateOf(tensor);
  v1::Tensor& input = *message.add_inputs();
  input.set_name(name);
  input.set_datatype(ToWire(state.datatype));
  *input.mutable_shape() = ToWire(state.shape);
  if (state.byte_size > 0 && state.IsIn(session->ledger())) {
    Use(state.lease, state.ToAccess(/*writes=*/false), *input.mutable_slice());
    footprint.inputs_in_place.push_back(tensor);
  } else {
    input.set_data(BytesOf(state.Reach(/*writes=*/false, deadline, cancel)));
  }
}

void Draft::AddOutputs(const std::vector<RequestedOutput>& wanted, const v1::Layout& layout,
                       const std::vector<Hold>& parts) {
  outputs_were_named = !wanted.empty();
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

void Draft::AddOutput(const RequestedOutput& wanted, const v1::LayoutTensor* planned,
                      const std::vector<Hold>& parts) {
  v1::RequestedOutput& output = *message.add_outputs();
  output.set_name(wanted.name);
  output.set_classification(wanted.classification);
  if (wanted.into) {
    const TensorState& room = *StateOf(wanted.into);
    if (!room.IsIn(session->ledger())) {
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

void Draft::CopyOverwrittenInputs() {
  // The inputs that have slices come first among the accesses, in the same order.
  std::size_t next = 0;
  for (v1::Tensor& input : *message.mutable_inputs()) {
    if (!input.has_slice()) {
      continue;
    }
    Tensor& tensor = footprint.inputs_in_place.at(next);
    Access& read = footprint.accesses.at(next++);
    if (std::ranges::none_of(footprint.accesses, [&read](const Access& other) {
          return other.lease == read.lease && Conflict(other, read);
        })) {
      continue;
    }
    const TensorState& state = *StateOf(tensor);
    const Placement where =
        state.gpu != nullptr ? Placement{Memory::kCuda, state.gpu->uuid()} : Placement{};
    const Hold lease = session->leases().AcquireScratch(state.byte_size, ToWire(where), deadline);
    tensor = CopyInto(lease, 0, state);
    read = StateOf(tensor)->ToAccess(/*writes=*/false);
    input.mutable_slice()->set_lease_id(read.lease);
    input.mutable_slice()->set_offset(read.offset);
    footprint.holds.push_back(lease);
  }
}

Tensor Draft::CopyInto(const Hold& lease, std::uint64_t offset, const TensorState& input) const {
  const Extent elements = input.Reach(/*writes=*/false, deadline, cancel);
  if (input.gpu != nullptr) {
    input.gpu->AwaitStream(cuda_stream);
  }
  TensorState staged = InLease(lease, offset, input.byte_size, input.datatype, input.shape);
  CopyBytes(staged.extent(), elements);
  return MakeTensor(std::move(staged));
}

void Draft::DropPlan() {
  may_resend = false;
  message.clear_model_revision();
  if (!outputs_were_named) {
    message.clear_outputs();
  }
  for (v1::RequestedOutput& output : *message.mutable_outputs()) {
    if (output.slice().lease_id() == scratch_lease) {
      output.clear_slice();
    }
  }
}

Error WrongType(const std::string& model, const v1::LayoutTensor& expected,
                const TensorState& given) {
  return Refusal(Reason::kTensorMismatch,
                 "the input " + Quoted(expected.name()) + " of " + Quoted(model) + " must be " +
                     ToString(FromWire(expected.datatype())) + ", but is " +
                     Describe(given.datatype, given.shape) + ". Convert it first.",
                 expected.name());
}

}  // namespace tensorlease::internal
