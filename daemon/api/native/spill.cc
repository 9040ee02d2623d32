#include "api/native/spill.h"

#include <vector>

#include "api/native/layout.h"

namespace tensorlease::daemon {
namespace {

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

void SpillOutputs(LeaseAllocator& allocator, const std::shared_ptr<Session>& owner,
                  uint64_t inline_limit, v1::InferResponse& response, Task done) {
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
  allocator.Lease({.session = owner}, v1::Placement(), lease_size,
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
