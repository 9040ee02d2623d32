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

// Goes on after a failure, so that no lease is left with no one to release it.
std::vector<Hold> AdoptAll(Session& session, const v1::InferResponse& response) {
  std::vector<Hold> adopted;
  std::optional<Error> failure;
  for (const v1::LeaseInfo& lease : response.leases()) {
    try {
      adopted.push_back(session.leases().Adopt(lease));
    } catch (const Error& error) {
      failure = error;
    }
  }
  if (failure) {
    throw Error(*failure);
  }
  return adopted;
}

Hold FindLease(const std::vector<Hold>& holds, const v1::Slice& slice) {
  const auto found = std::ranges::find_if(holds, [&slice](const Hold& hold) {
    return hold->info.id == slice.lease_id() && slice.offset() <= hold->info.byte_size &&
           slice.byte_size() <= hold->info.byte_size - slice.offset();
  });
  return found == holds.end() ? nullptr : *found;
}

TensorState ReadOutput(const Draft& draft, const std::vector<Hold>& adopted, v1::Tensor& output) {
  const DataType datatype = FromWire(output.datatype());
  Shape shape = FromWire(output.shape());
  if (!output.has_slice()) {
    return OnHeap(std::move(*output.mutable_data()), datatype, std::move(shape));
  }
  const v1::Slice& slice = output.slice();
  if (Hold lease = FindLease(adopted, slice)) {
    return InLease(std::move(lease), slice.offset(), slice.byte_size(), datatype, std::move(shape));
  }
  Hold lease = FindLease(draft.footprint.holds, slice);
  if (!lease) {
    throw Refusal(Reason::kInternal, "the daemon put " + Quoted(output.name()) + " in no lease");
  }
  TensorState tensor =
      InLease(std::move(lease), slice.offset(), slice.byte_size(), datatype, std::move(shape));
  if (slice.lease_id() == draft.scratch_lease && tensor.byte_size < draft.copy_below) {
    return OnHeap(BytesOf(tensor.extent()), datatype, std::move(tensor.shape));
  }
  const auto& parts = draft.overwritten_leases;
  if (std::ranges::find(parts, slice.lease_id()) != parts.end()) {
    tensor.rounds = draft.rounds;
    tensor.round = draft.round;
  }
  return tensor;
}

}  // namespace

Result ReadResult(const Draft& draft, v1::InferResponse response) {
  const std::vector<Hold> adopted = AdoptAll(*draft.session, response);
  Result result{.id = response.id(), .version = response.version()};
  for (v1::Tensor& output : *response.mutable_outputs()) {
    result.outputs.emplace(output.name(), MakeTensor(ReadOutput(draft, adopted, output)));
  }
  for (const auto& [name, parameter] : response.parameters()) {
    result.parameters.emplace(name, ReadParameter(parameter));
  }
  return result;
}

}  // namespace tensorlease::internal
