#include "extent.h"

#include <cstring>
#include <functional>
#include <span>

namespace tensorlease::internal {
namespace {

bool Overlap(const std::byte* one, const std::byte* other, std::size_t size) {
  return std::less()(one, other + size) && std::less()(other, one + size);
}

}  // namespace

void CopyBytes(const Extent& to, const Extent& from) {
  const std::size_t size = from.size;
  if (size == 0) {
    return;
  }
  if (from.gpu == nullptr && to.gpu == nullptr) {
    std::memmove(to.data, from.data, size);
  } else if (from.gpu == nullptr) {
    to.gpu->Upload(to.data, from.data, size);
  } else if (to.gpu == nullptr) {
    from.gpu->Download(to.data, from.data, size);
  } else if (to.gpu == from.gpu && !Overlap(to.data, from.data, size)) {
    to.gpu->CopyWithin(to.data, from.data, size);
  } else {
    // CUDA does not define a copy between ranges that overlap.
    std::string staged(size, '\0');
    from.gpu->Download(ExtentOf(staged).data, from.data, size);
    to.gpu->Upload(to.data, ExtentOf(staged).data, size);
  }
}

std::string BytesOf(const Extent& extent) {
  std::string bytes(extent.size, '\0');
  CopyBytes(ExtentOf(bytes), extent);
  return bytes;
}

Extent ExtentOf(std::string& bytes) {
  return {.data = std::as_writable_bytes(std::span(bytes)).data(), .size = bytes.size()};
}

}  // namespace tensorlease::internal
