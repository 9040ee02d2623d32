// What the broker needs of the inference server. No method calls back before it returns, and each
// calls back exactly once.
#pragma once

#include <map>
#include <string>

#include "base/result.h"
#include "base/scheduler.h"
#include "broker/ids.h"
#include "broker/memory.h"

namespace tensorlease::daemon {

// The upstream's regions, by name.
using RegionList = std::map<std::string, v1::MemoryKind>;

struct Dispatch;

class Upstream {
 public:
  // Which regions have their tensors copied inline because they cannot be registered.
  enum class Copies : uint8_t { kNone, kIfRefused, kAll };

  virtual ~Upstream() = default;

  virtual Copies CopyPolicy() const { return Copies::kNone; }

  // Whether it has shown that it can map the daemon's files.
  virtual bool SharesHostMemory() const = 0;

  // Fails with UPSTREAM_UNAVAILABLE while the upstream cannot be reached.
  virtual Result<> Available() const = 0;

  // Fails with REGISTRATION_FAILED if the upstream refuses. Any other error means that the upstream
  // is unavailable, and may or may not have the region.
  virtual void Register(const std::string& name, const RegionAddress& address, Done<> done) = 0;

  // Succeeds once the region is provably gone, and so is a fence. Keeps trying while the region is
  // in use, and fails only when the upstream has been found unavailable.
  virtual void Unregister(const std::string& name, v1::MemoryKind kind, Done<> done) = 0;

  // Call this after a fence. If the upstream was replaced after `sent`, the old process may still
  // be running the request. `confirmed` runs once that process can no longer write either.
  virtual void ConfirmFence(TimePoint sent, Task confirmed) = 0;

  // Lists the regions of this daemon and of its predecessors.
  virtual void ListRegions(Done<RegionList> done) = 0;

  // Whether it has lately described a model of this name.
  virtual bool HasModel(const std::string& /*name*/) const { return false; }

  // Whether it reports an ensemble's failure before all of its steps have ended.
  virtual bool EnsemblesFailEarly() const = 0;

  // Ends a sequence by sending a Plan's `ending`, which must stay unchanged until `done` runs.
  virtual void EndSequence(const v1::InferRequest& ending, const Dispatch& dispatch, bool streams,
                           Done<> done) = 0;
  // The number of bytes that EndSequence would send.
  virtual uint64_t SizeOfEnding(const v1::InferRequest& ending) const = 0;
};

}  // namespace tensorlease::daemon
