// From the daemon's reply to a Result.
#include <google/protobuf/arena.h>

#include <algorithm>
#include <array>
#include <utility>

#include "messages.h"
#include "pending_request.h"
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

TensorState ReadOutput(const RequestBuilder& request, v1::Tensor& output) {
  const DataType datatype = FromWire(output.datatype());
  Shape shape = FromWire(output.shape());
  if (!output.has_slice()) {
    return OnHeap(std::move(*output.mutable_data()), datatype, std::move(shape));
  }
  const v1::Slice& slice = output.slice();
  const std::vector<Hold>& holds = request.memory.holds;
  const auto lease = std::ranges::find_if(holds, [&slice](const Hold& hold) {
    return hold->info.id == slice.lease_id() && slice.offset() <= hold->info.byte_size &&
           slice.byte_size() <= hold->info.byte_size - slice.offset();
  });
  if (lease == holds.end()) {
    throw Refusal(Reason::kInternal, "the daemon put " + Quoted(output.name()) + " in no lease");
  }
  TensorState tensor =
      InLease(*lease, slice.offset(), slice.byte_size(), datatype, std::move(shape));
  if (slice.lease_id() == request.message.output_room().lease_id() &&
      tensor.byte_size < request.copy_below) {
    return OnHeap(BytesOf(tensor.extent()), datatype, std::move(tensor.shape));
  }
  if (std::cmp_less(lease - holds.begin(), request.own_parts)) {
    tensor.rounds = request.rounds;
    tensor.round = request.round;
  }
  return tensor;
}

}  // namespace

Result ReadResult(const RequestBuilder& request, const std::string& reply, bool streaming) {
  // The many small parts of a reply then cost no allocation.
  std::array<std::max_align_t, 128> block;
  google::protobuf::Arena arena(reinterpret_cast<char*>(block.data()), sizeof block);
  auto& part = *google::protobuf::Arena::CreateMessage<v1::InferStreamResponse>(&arena);
  if (!(streaming ? part.ParseFromString(reply)
                  : part.mutable_response()->ParseFromString(reply))) {
    throw Refusal(Reason::kInternal, "the daemon sent a malformed reply");
  }
  v1::InferResponse& response = *part.mutable_response();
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
