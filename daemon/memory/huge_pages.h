#pragma once

#include <cstdint>

#include "base/fd.h"

namespace tensorlease::daemon {

// Fills as much of a new, empty file in /dev/shm with zeroed huge pages as the kernel will. They
// are several times quicker to get, to map and to free than small ones. Whatever is left stays a
// hole. Blocks.
void TakeHugePages(const Fd& file, uint64_t byte_size);

}  // namespace tensorlease::daemon
