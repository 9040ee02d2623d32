#include "reply.h"

#include <algorithm>
#include <utility>

#include "messages.h"
#include "wire.h"

namespace tensorlease::internal {
namespace {

Parameter ReadParameter(const v1::Parameter& parameter) {
  switch (parameter.value_case()) {
    case v1::Parameter::kBoolValue:
      return parameter.bool_value();
    case v1::Parameter::kIntValue:
      return parameter.int_value();
    case v1::Parameter::kDoubleValue:
      return parameter.double_value();
    default:
      return parameter.string_value();
  }
}

Hold FindLease(const std::vector<Hold>& holds, const v1::Slice& slice) {
  const auto found = std::ranges::find_if(holds, [&slice](const Hold& hold) {
    return hold->info.id == slice.lease_id() && slice.offset() <= hold->info.byte_size &&
           slice.byte_size() <= hold->info.byte_size - slice.offset();
  });
  return found == holds.end() ? nullptr : *found;
}

TensorState ReadOutput(const RequestBuilder& request, v1::Tensor& output) {
  const DataType datatype = FromWire(output.datatype());
  Shape shape = FromWire(output.shape());
  if (!output.has_slice()) {
    return OnHeap(std::move(*output.mutable_data()), datatype, std::move(shape));
  }
  const v1::Slice& slice = output.slice();
  Hold lease = FindLease(request.memory.holds, slice);
  if (!lease) {
    throw Refusal(Reason::kInternal, "the daemon put " + Quoted(output.name()) + " in no lease");
  }
  TensorState tensor =
      InLease(std::move(lease), slice.offset(), slice.byte_size(), datatype, std::move(shape));
  if (slice.lease_id() == request.message.output_room().lease_id() &&
      tensor.byte_size < request.copy_below) {
    return OnHeap(BytesOf(tensor.extent()), datatype, std::move(tensor.shape));
  }
  const auto& parts = request.overwritten_leases;
  if (std::ranges::find(parts, slice.lease_id()) != parts.end()) {
    tensor.rounds = request.rounds;
    tensor.round = request.round;
  }
  return tensor;
}

}  // namespace

Result ReadResult(const RequestBuilder& request, v1::InferResponse response) {
  if (const RoomEstimate& room = request.room_estimate) {
    *room = std::max(response.output_room_wanted(), *room / 2);
  }
  Result result{.id = response.id(), .version = response.version()};
  for (v1::Tensor& output : *response.mutable_outputs()) {
    result.outputs.emplace(output.name(), MakeTensor(ReadOutput(request, output)));
  }
  for (const auto& [name, parameter] : response.parameters()) {
    result.parameters.emplace(name, ReadParameter(parameter));
  }
  return result;
}

}  // namespace tensorlease::internal
