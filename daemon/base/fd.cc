#include "base/fd.h"

#include <unistd.h>

namespace tensorlease::daemon {

Fd& Fd::operator=(Fd&& other) noexcept {
  const Fd previous(std::exchange(number_, other.Release()));
  return *this;
}

Fd::~Fd() {
  if (number_ >= 0) {
    close(number_);
  }
}

}  // namespace tensorlease::daemon
