#include "base/descriptor_reserve.h"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <limits>

namespace tensorlease::daemon {
namespace {

int DescriptorLimit() {
  rlimit limit = {.rlim_cur = RLIM_INFINITY};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int>(std::min<rlim_t>(limit.rlim_cur, std::numeric_limits<int>::max()));
}

int ReserveOf(int limit) {
  constexpr int kMostReserved = 256;
  return std::min(kMostReserved, limit / 4);
}

}  // namespace

int ReservedDescriptors() {
  return ReserveOf(DescriptorLimit());
}

bool IsInReserve(int descriptor, DescriptorUse use) {
  constexpr std::array kQuartersKept = {4, 3, 1};
  const int limit = DescriptorLimit();
  return descriptor >= limit - (ReserveOf(limit) * kQuartersKept.at(static_cast<size_t>(use)) / 4);
}

Fd UnlessInReserve(Fd descriptor, DescriptorUse use) {
  if (descriptor && IsInReserve(descriptor.Get(), use)) {
    descriptor = {};
    errno = EMFILE;
  }
  return descriptor;
}

}  // namespace tensorlease::daemon
