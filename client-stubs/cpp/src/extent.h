// A run of bytes on the host or a GPU, and copies between two.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "gpu.h"

namespace tensorlease::internal {

struct Extent {
  std::byte* data = nullptr;
  std::size_t size = 0;
  // Null for host memory.
  const Gpu* gpu = nullptr;
  // Set if the bytes lie in a lease's private copy, which stays in use while this lives.
  std::shared_ptr<const void> private_use{};
};

// Copies all of `from`, which may overlap `to`. Both wait for nothing but the copy.
void CopyBytes(const Extent& to, const Extent& from);
std::string BytesOf(const Extent& extent);

// The string's own bytes.
Extent ExtentOf(std::string& bytes);

}  // namespace tensorlease::internal
