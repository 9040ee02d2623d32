// A Triton whose every step is an event for the simulation to order. It behaves as the real one
// does where that is dangerous: a request whose call broke runs on, and writes late.
#pragma once

#include <list>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "broker/arithmetic.h"
#include "broker/request/job.h"
#include "broker/upstream.h"
#include "manual_scheduler.h"

namespace tensorlease::daemon {

class SimulatedUpstream final : public Upstream {
 public:
  struct Touch {
    std::string region_name;
    // The region's memory, once the name has been looked up.
    std::string key;
    ByteRange range;
    bool writes = false;
  };

  struct Request {
    std::string id;
    std::vector<Touch> touches;
    std::optional<SequenceId> sequence_id;
    uint64_t channel = 0;
    bool starts = false;
    bool ends = false;
    bool running = false;
    // Null once the call has broken.
    Done<> done;
  };

  explicit SimulatedUpstream(ManualScheduler& scheduler) : scheduler_(scheduler) {}

  Copies CopyPolicy() const override { return copies; }
  bool SharesHostMemory() const override { return Available() && copies != Copies::kAll; }
  bool EnsemblesFailEarly() const override { return true; }
  Result<> Available() const override;
  void Register(const std::string& name, const RegionAddress& address, Done<> done) override;
  void Unregister(const std::string& name, v1::MemoryKind kind, Done<> done) override;
  void ConfirmFence(TimePoint /*sent*/, Task confirmed) override {
    scheduler_.events.push_back(std::move(confirmed));
  }
  void ListRegions(Done<RegionList> done) override;
  void EndSequence(const v1::InferRequest& ending, const Dispatch& dispatch, bool streams,
                   Done<> done) override;
  uint64_t SizeOfEnding(const v1::InferRequest& /*ending*/) const override { return 0; }

  // For payloads.
  auto& Events() { return scheduler_.events; }
  void FindModel(const std::string& name, Done<std::shared_ptr<const Model>> done);
  // Returns a task that cancels the call.
  Task Infer(Request sent, const Dispatch& dispatch);

  // Faults.
  void BreakCall(size_t which);
  void Partition();
  void Crash();
  void Recover();
  void UnregisterAll();

  Task on_change;
  Copies copies = Copies::kNone;
  // Says that a region is gone without waiting for its requests, as Triton's Unregister does.
  bool skips_fences = false;

  std::map<std::string, RegionAddress> regions;
  std::list<std::shared_ptr<Request>> requests;
  std::set<SequenceId> live_sequences;
  // Sequences whose end the daemon had no way to deliver.
  std::set<SequenceId> unreachable_sequences;
  bool sequence_taken_over = false;
  bool step_overtook = false;

 private:
  void Parse(const std::shared_ptr<Request>& request);
  void Finish(const std::shared_ptr<Request>& request, Result<> reply);
  bool FollowsAnother(const Request& request) const;
  bool IsFollowed(const Request& request) const;
  void Break(Request& request);
  bool InUse(const std::string& name) const;

  ManualScheduler& scheduler_;
  bool reachable_ = true;
  // A step was refused after later ones had been sent, so their owner may start them anew.
  std::set<SequenceId> spoiled_sequences_;
  std::map<SequenceId, uint64_t> last_steps_;
  std::set<std::string> names_ever_used_;
  std::map<std::string, std::shared_ptr<const Model>> known_models_;
};

}  // namespace tensorlease::daemon
