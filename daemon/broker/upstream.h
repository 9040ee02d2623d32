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
  // Which regions' tensors are sent inline, for want of a registration.
  enum class Copies : uint8_t { kNone, kIfRefused, kAll };

  virtual ~Upstream() = default;

  virtual Copies CopyPolicy() const { return Copies::kNone; }

  // Whether it has shown that it can map the daemon's files.
  virtual bool SharesHostMemory() const = 0;

  // Fails with UPSTREAM_UNAVAILABLE while the upstream cannot be reached.
  virtual Result<> Available() const = 0;

  // Fails with REGISTRATION_FAILED if the upstream refuses. After any other error it may or may
  // not have the region, and it has been found unavailable.
  virtual void Register(const std::string& name, const RegionAddress& address, Done<> done) = 0;

  // Succeeds once the region is provably gone, and so is a fence. Keeps trying while the region is
  // in use, and fails only when the upstream has been found unavailable.
  virtual void Unregister(const std::string& name, v1::MemoryKind kind, Done<> done) = 0;

  // For after a fence: a server that has replaced the one that got a request at `sent` cannot vouch
  // for its end. `confirmed` runs once that one can no longer write either.
  virtual void ConfirmFence(TimePoint sent, Task confirmed) = 0;

  // Lists the regions of this daemon and of its predecessors.
  virtual void ListRegions(Done<RegionList> done) = 0;

  // Whether it has lately described a model of this name.
  virtual bool HasModel(const std::string& /*name*/) const { return false; }

  // Whether it reports an ensemble's failure before all of its steps have ended.
  virtual bool EnsemblesFailEarly() const = 0;

  // Ends a sequence with `ending`, which is a Plan's and stays as it is until `done`.
  virtual void EndSequence(const v1::InferRequest& ending, const Dispatch& dispatch, bool streams,
                           Done<> done) = 0;
  // How many bytes that sends.
  virtual uint64_t SizeOfEnding(const v1::InferRequest& ending) const = 0;
};

}  // namespace tensorlease::daemon
