// CUDA, through the driver API of a `libcuda.so.1` that is loaded when first needed.
//
// Waiting for a whole context is invalid while any of its streams is being captured into a graph.
// So only the program's threads call AwaitAllStreams, never the connection's.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

namespace tensorlease::internal {

// A GPU that this process sees. Every call works in the device's primary context, which the CUDA
// runtime uses too, and leaves the thread's current context as it was.
class Gpu {
 public:
  // Both throw kMemoryUnavailable, with the cause.
  static const Gpu& ByOrdinal(int ordinal);
  static const Gpu& ByUuid(std::string_view uuid);

  Gpu(int ordinal, int device, std::string uuid)
      : ordinal_(ordinal), device_(device), uuid_(std::move(uuid)) {}

  int ordinal() const { return ordinal_; }
  const std::string& uuid() const { return uuid_; }

  // Opens an IPC handle, or throws with `advice`. The last copy of the pointer closes it, and no
  // work may then be queued on it.
  std::shared_ptr<std::byte> Import(std::string_view ipc_handle, const std::string& advice) const;
  // Memory of this process alone. The last copy of the pointer frees it, on the same condition.
  std::shared_ptr<std::byte> Allocate(std::size_t size) const;

  // Waits for the work on one stream, or on the default stream if that is null.
  void AwaitStream(void* stream) const;
  void AwaitAllStreams() const;

  // Each is complete when it returns.
  void Upload(std::byte* to, const std::byte* from, std::size_t size) const;
  void Download(std::byte* to, const std::byte* from, std::size_t size) const;
  void CopyWithin(std::byte* to, const std::byte* from, std::size_t size) const;
  void Zero(std::byte* to, std::size_t size) const;

 private:
  class Current;

  void* Context() const;
  // `dispose` is the driver's function that closes or frees the address.
  std::shared_ptr<std::byte> Own(std::uint64_t address, int (*dispose)(std::uint64_t)) const;

  int ordinal_;
  int device_;
  std::string uuid_;
  mutable std::atomic<void*> context_ = nullptr;
};

}  // namespace tensorlease::internal
