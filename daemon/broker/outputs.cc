#include "broker/outputs.h"

#include <algorithm>
#include <vector>

#include "broker/api_limits.h"
#include "broker/layout.h"
#include "broker/tensor_size.h"

namespace tensorlease::daemon {
namespace {

auto IndexOf(const auto& tensors, const std::string& name) {
  const auto named = [&](const auto& tensor) { return tensor.name() == name; };
  return std::ranges::find_if(tensors, named) - tensors.begin();
}

struct Move {
  v1::Tensor* output;
  uint64_t offset;
};

Result<> CopyOut(const std::vector<Move>& moves, Backing& backing) {
  for (const Move& move : moves) {
    RETURN_IF_ERROR(backing.Write(move.offset, move.output->data()));
  }
  return {};
}

void PointAtLease(const std::vector<Move>& moves, LeaseId lease) {
  for (const Move& move : moves) {
    const uint64_t byte_size = move.output->data().size();
    v1::Slice& slice = *move.output->mutable_slice();
    slice.set_lease_id(Number(lease));
    slice.set_offset(move.offset);
    slice.set_byte_size(byte_size);
  }
}

void FillLease(Region& region, std::vector<Move> moves, v1::InferResponse& response, Task done) {
  v1::Slice whole;
  whole.set_byte_size(region.Info().byte_size());
  Result<Pin> pin = region.Hold(whole, Access::kWrite);
  Expect(pin.has_value(), "a lease that was just granted is free");
  Backing& backing = pin->Bytes();
  auto copy = [&backing, moves = std::move(moves), lease = region.Id()] {
    return CopyOut(moves, backing).map([&] { PointAtLease(moves, lease); });
  };
  auto finish = [&response, pin = std::move(*pin),
                 done = std::move(done)](const Result<>& copied) mutable {
    if (copied) {
      *response.add_leases() = pin.In().Info();
    } else {
      pin.In().Release();
    }
    done();
  };
  region.Workers().Offload(std::move(copy), std::move(finish));
}

}  // namespace

void SortOutputs(const v1::InferRequest& request, const Model& model, v1::InferResponse& response) {
  auto& outputs = *response.mutable_outputs();
  if (outputs.size() < 2) {
    return;
  }
  const auto rank = [&](const v1::Tensor* output) {
    return request.outputs().empty() ? IndexOf(model.info.outputs(), output->name())
                                     : IndexOf(request.outputs(), output->name());
  };
  std::sort(
      outputs.pointer_begin(), outputs.pointer_end(),
      [&](const v1::Tensor* left, const v1::Tensor* right) { return rank(left) < rank(right); });
}

bool HasInlineOutputs(const v1::InferRequest& request) {
  return request.outputs().empty() ||
         !std::ranges::all_of(request.outputs(), &v1::RequestedOutput::has_slice);
}

uint64_t GuessInlineOutputBytes(const v1::InferRequest& request, const Model& model) {
  // With no more to go by, 512 requests may be under way.
  constexpr uint64_t kForOpenSize = kMaxReplyBytes / 512;
  const bool has_batch = !request.inputs().empty() && !request.inputs(0).shape().empty();
  const int64_t batch_size = has_batch ? request.inputs(0).shape(0) : 0;
  uint64_t total = 0;
  bool any_open = false;
  for (const v1::TensorSpec& spec : model.info.outputs()) {
    const auto asked =
        std::ranges::find(request.outputs(), spec.name(), &v1::RequestedOutput::name);
    if (request.outputs().empty() || (asked != request.outputs().end() && !asked->has_slice())) {
      const auto size = FixedByteSize(spec.datatype(), ShapeInBatch(model, spec, batch_size));
      total = Add(total, size.value_or(0));
      any_open |= !size;
    }
  }
  return any_open ? std::max(total, kForOpenSize) : total;
}

Result<> BindOutputs(const v1::InferRequest& request, v1::InferResponse& response) {
  for (v1::Tensor& output : *response.mutable_outputs()) {
    const auto asked =
        std::ranges::find(request.outputs(), output.name(), &v1::RequestedOutput::name);
    if (asked == request.outputs().end() || !asked->has_slice()) {
      continue;
    }
    const uint64_t room = asked->slice().byte_size();
    const uint64_t size = FixedByteSize(output.datatype(), ShapeOf(output))
                              .value_or(std::max<uint64_t>(room, output.data().size()));
    if (size > room) {
      return OutputTooSmall(output.name(), size, room);
    }
    if (!output.data().empty()) {
      return OutputMisplaced(output.name());
    }
    *output.mutable_slice() = asked->slice();
    output.mutable_slice()->set_byte_size(size);
  }
  return {};
}

void SpillOutputs(Lessor& lessor, const std::shared_ptr<Session>& owner, uint64_t inline_limit,
                  v1::InferResponse& response, Task done) {
  std::vector<Move> moves;
  uint64_t lease_size = 0;
  for (v1::Tensor& output : *response.mutable_outputs()) {
    const uint64_t size = output.data().size();
    if (size <= inline_limit) {
      inline_limit -= size;
    } else {
      moves.push_back({.output = &output, .offset = RoundUp(lease_size, kHostAlignment)});
      lease_size = moves.back().offset + size;
    }
  }
  if (moves.empty()) {
    done();
    return;
  }
  lessor.Lease({.session = owner}, v1::Placement(), lease_size,
               [&response, moves = std::move(moves),
                done = std::move(done)](Result<std::shared_ptr<Region>> leased) mutable {
                 if (leased) {
                   FillLease(**leased, std::move(moves), response, std::move(done));
                 } else {
                   done();
                 }
               });
}

}  // namespace tensorlease::daemon
