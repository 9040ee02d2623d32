#include "api/native/spill.h"

#include <vector>

#include "api/placing.h"

namespace tensorlease::daemon {
namespace {

using Moves = std::vector<Placing::Move>;

void FillLease(Region& region, Moves moves, v1::InferResponse& response, Task done) {
  v1::Slice whole;
  whole.set_byte_size(region.Info().byte_size());
  Result<Pin> pin = region.Hold(whole, Access::kWrite);
  Expect(pin.has_value(), "a lease that was just granted is free");
  // Point at the lease only once it has every output, since it is released after a failure.
  auto copy = [&backing = pin->Bytes(), moves = std::move(moves),
               lease = region.Id()]() -> Result<> {
    for (const auto& [output, slice] : moves) {
      RETURN_IF_ERROR(backing.Write(slice.offset(), output->data()));
    }
    for (const auto& [output, slice] : moves) {
      (*output->mutable_slice() = slice).set_lease_id(Number(lease));
    }
    return {};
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
  Moves moves;
  uint64_t lease_size = 0;
  for (v1::Tensor& output : *response.mutable_outputs()) {
    const uint64_t size = output.data().size();
    if (size <= inline_limit) {
      inline_limit -= size;
    } else {
      v1::Slice& slice = moves.emplace_back(Placing::Move{.output = &output}).slice;
      slice.set_offset(RoundUp(lease_size, kHostAlignment));
      slice.set_byte_size(size);
      lease_size = slice.offset() + size;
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
