// The work that a context has been given and has not done.
//
// A real GPU does it as soon as it can, which hides a missing synchronisation most of the time.
// This one does it as late as CUDA allows: when something that must wait for it does.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace cuda_emulator {

struct Stream {
  enum class Kind : uint8_t {
    // Waits for the earlier work of blocking streams, as they do for its own.
    kLegacy,
    kBlocking,
    kNonBlocking,
  };

  // Unique within a context.
  uint64_t id = 0;
  Kind kind = Kind::kLegacy;
};

struct Work {
  Stream stream;
  // The numbers of the allocations that it touches.
  std::vector<uint64_t> allocations;
  std::function<void()> run;
};

class WorkQueue {
 public:
  void Add(Work work);
  // Does the stream's work, and only as much other work as that waits for.
  void Finish(const Stream& stream);
  void FinishAll();
  bool Touches(uint64_t allocation) const;

 private:
  std::vector<Work> pending_;
};

}  // namespace cuda_emulator
