#pragma once

#include <unistd.h>

#include <cstdint>

#include "base/result.h"

namespace tensorlease::daemon {

// Good enough for secrets.
inline uint64_t RandomNumber() {
  uint64_t number = 0;
  Expect(getentropy(&number, sizeof number) == 0, "the kernel gives random bytes");
  return number;
}

}  // namespace tensorlease::daemon
