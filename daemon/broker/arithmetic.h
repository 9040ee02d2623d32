// Every sum and product of a client's numbers is made here. They saturate: a result that
// overflowed is kTooLarge, stays so through later steps, and fits no lease.
#pragma once

#include <cstdint>
#include <limits>

namespace tensorlease::daemon {

inline constexpr uint64_t kTooLarge = std::numeric_limits<uint64_t>::max();

constexpr uint64_t Add(uint64_t left, uint64_t right) {
  uint64_t sum = 0;
  return __builtin_add_overflow(left, right, &sum) ? kTooLarge : sum;
}

constexpr uint64_t Multiply(uint64_t left, uint64_t right) {
  uint64_t product = 0;
  return __builtin_mul_overflow(left, right, &product) ? kTooLarge : product;
}

constexpr uint64_t RoundUp(uint64_t value, uint64_t multiple) {
  return Add(value, (multiple - (value % multiple)) % multiple);
}

struct ByteRange {
  uint64_t offset = 0;
  uint64_t size = 0;

  constexpr uint64_t End() const { return Add(offset, size); }

  constexpr bool Overlaps(const ByteRange& other) const {
    return size > 0 && other.size > 0 && offset < other.End() && other.offset < End();
  }
};

}  // namespace tensorlease::daemon
