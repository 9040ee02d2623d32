// What the broker needs of the inference server. No method calls back before it returns, and each
// calls back exactly once.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/scheduler.h"
#include "broker/ids.h"
#include "broker/memory.h"
#include "broker/model.h"

namespace tensorlease::daemon {

// The upstream's regions, by name.
using RegionList = std::map<std::string, v1::MemoryKind>;

// A request that came in the upstream's own API is relayed: the broker sees to its memory, its
// sequence and its turn, and leaves the rest for the upstream to judge and to answer in its own
// words. That rest travels in here, unread.
struct Relay;

// A checked request, ready to go. What it refers to stays as it is until the call is done.
struct Submission {
  // Older Tritons refuse an empty slice, so an output that has one is asked for inline.
  static bool InRegion(const v1::RequestedOutput& output) { return output.slice().byte_size() > 0; }

  const std::string& RegionOf(const v1::Slice& slice) const {
    return region_names->at(LeaseId{slice.lease_id()});
  }

  const v1::InferRequest& request;
  const std::map<LeaseId, std::string>* region_names = nullptr;
  std::optional<SequenceId> sequence_id;
  bool to_ensemble = false;
  // The model may choose the code of an error freely.
  bool to_python = false;
  Relay* relay = nullptr;
  // False for a relayed request that fails our checks, and so is likely to be refused.
  bool conforms = true;
};

// Takes one response of a stream. The next comes only after `more` has been called.
using ResponseSink = Function<void(v1::InferResponse response, Task more)>;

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

  // A recent description, or null.
  virtual std::shared_ptr<const Model> KnownModel(const std::string& name,
                                                  const std::string& version) = 0;
  virtual void FetchModel(const std::string& name, const std::string& version,
                          Done<std::shared_ptr<const Model>> done) = 0;

  // Whether it reports an ensemble's failure before all of its steps have ended.
  virtual bool EnsemblesFailEarly() const = 0;

  // An input with neither data nor a slice is sent as zeros, unless the request is relayed.
  // In a response, outputs that went to a region have empty data. An error has its outcome, and
  // `settled` is false if the call broke; REGISTRATION_FAILED means that a region was unknown.
  // Both return a task that cancels the call, or null where that cannot be done safely.
  virtual Task Infer(const Submission& submission, Done<v1::InferResponse> done) = 0;
  virtual Task Stream(const Submission& submission, ResponseSink sink, Done<> done) = 0;
};

}  // namespace tensorlease::daemon
