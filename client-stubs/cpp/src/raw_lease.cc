#include <algorithm>
#include <mutex>
#include <utility>

#include "messages.h"
#include "session_keeper.h"
#include "tensor_state.h"
#include "tensorlease/client.h"
#include "wire.h"

namespace tensorlease {

using internal::Refusal;

class internal::RawLeaseState {
 public:
  RawLeaseState(std::shared_ptr<SessionKeeper> keeper, Hold hold, std::size_t byte_size)
      : keeper_(std::move(keeper)), byte_size_(byte_size), hold_(std::move(hold)) {}

  // As asked for. The region may be larger.
  std::size_t byte_size() const { return byte_size_; }

  Hold hold() {
    origin_.Check("lease");
    const std::scoped_lock lock(mutex_);
    if (!hold_) {
      throw Refusal(Reason::kLeaseUnknown, "this lease was released");
    }
    return hold_;
  }

  void Release() {
    if (!origin_.inherited()) {
      const std::scoped_lock lock(mutex_);
      hold_.reset();
    }
  }

 private:
  const std::shared_ptr<SessionKeeper> keeper_;
  const std::size_t byte_size_;
  const Origin origin_;
  std::mutex mutex_;
  Hold hold_;
};

RawLease Client::Lease(std::size_t byte_size, const Placement& placement, Duration timeout,
                       Duration wait) const {
  if (byte_size == 0) {
    throw Refusal(Reason::kInvalidRequest, "a lease needs at least one byte");
  }
  const auto& keeper = StateOf(*this);
  const internal::Deadline deadline(timeout);
  internal::Hold hold = keeper->InSession(deadline, [&](const auto& session) {
    return session->leases().AcquireZeroed(byte_size, internal::ToWire(placement), deadline, wait);
  });
  return RawLease(std::make_shared<internal::RawLeaseState>(keeper, std::move(hold), byte_size));
}

LeaseInfo RawLease::info() const {
  return StateOf(*this)->hold()->info;
}

Tensor RawLease::Slice(DataType datatype, Shape shape, std::size_t offset,
                       std::size_t byte_size) const {
  const std::size_t lease_size = StateOf(*this)->byte_size();
  const std::size_t needed = internal::ByteSize(datatype, shape);
  if (datatype != DataType::kBytes) {
    byte_size = needed;
  }
  if (offset > lease_size || byte_size > lease_size - offset) {
    throw Refusal(Reason::kSliceOutOfRange,
                  internal::Describe(datatype, shape) + " takes " + std::to_string(byte_size) +
                      " bytes at offset " + std::to_string(offset) + ", but the lease has only " +
                      std::to_string(lease_size));
  }
  if (offset % std::max<std::size_t>(ElementSize(datatype), 1) != 0) {
    throw Refusal(Reason::kInvalidRequest, "the offset " + std::to_string(offset) +
                                               " is not aligned for " + ToString(datatype) +
                                               ". Use a multiple of 64, or of 256 on a GPU.");
  }
  return internal::MakeTensor(
      internal::InLease(StateOf(*this)->hold(), offset, byte_size, datatype, std::move(shape)));
}

Tensor RawLease::Whole() const {
  return Slice(DataType::kUint8, {static_cast<std::int64_t>(StateOf(*this)->byte_size())});
}

void RawLease::Release() const {
  StateOf(*this)->Release();
}

}  // namespace tensorlease
