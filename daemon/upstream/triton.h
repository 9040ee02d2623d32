// The real upstream. It holds the parts of this layer, which reach each other through it.
#pragma once

#include <functional>
#include <string>

#include "base/loop.h"
#include "broker/upstream.h"
#include "config/config.h"
#include "memory/canary.h"
#include "upstream/catalogue.h"
#include "upstream/gpu_numbering.h"
#include "upstream/grpc/route.h"
#include "upstream/http/route.h"
#include "upstream/monitor.h"
#include "upstream/registry.h"

namespace tensorlease::daemon {

class Triton final : public Upstream {
 public:
  // Keeps, of the regions of all daemons, those of this one and its predecessors.
  using SelectOwn = std::function<RegionList(RegionList)>;

  // `on_change` runs when Triton comes, goes, or may have lost regions.
  Triton(Loop& loop, UpstreamConfig config, SelectOwn select_own, Canary& canary, Task on_change);

  Result<> Available() const override { return monitor.Available(); }
  Copies CopyPolicy() const override;
  bool SharesHostMemory() const override { return monitor.CanaryRegistered(); }
  void Register(const std::string& name, const RegionAddress& address, Done<> done) override {
    registry.Register(name, address, std::move(done));
  }
  void Unregister(const std::string& name, v1::MemoryKind kind, Done<> done) override {
    registry.Unregister(name, kind, std::move(done));
  }
  void ConfirmFence(TimePoint sent, Task confirmed) override {
    registry.ConfirmFence(sent, std::move(confirmed));
  }
  void ListRegions(Done<RegionList> done) override { registry.List(std::move(done)); }
  void EndSequence(const v1::InferRequest& ending, const Dispatch& dispatch, bool streams,
                   Done<> done) override;
  uint64_t SizeOfEnding(const v1::InferRequest& ending) const override;
  bool HasModel(const std::string& name) const override { return catalogue.Has(name); }
  bool EnsemblesFailEarly() const override { return !monitor.VersionIsAtLeast(2, 66); }

  // Picks the request's route, and calls back only after it has returned. Returns a task that
  // cancels the request, or null where that cannot be done safely.
  Task Submit(const Submission& submission, ReplySink sink);

  void Report(v1::GetStatusResponse& status) const;

  // To stop, call Retire to unregister the canary, then Close to break open calls, then wait for
  // Idle.
  void Retire(Task done);
  void Close();
  bool Idle() const { return grpc.Idle() && registry.Idle(); }

  // Forgets all that was known of the last Triton, and runs `on_change`.
  void OnChange();

  // While the parts are constructed or destroyed, they may use only the members above them.
  Loop& loop;
  const UpstreamConfig config;
  Canary& canary;
  const SelectOwn select_own;
  v1::Counters counters;
  GrpcClient grpc{loop, config};
  GrpcRoute grpc_route{*this};
  HttpRoute http_route{*this};
  Registry registry{*this};
  Monitor monitor{*this};
  Catalogue catalogue{*this};
  GpuNumbering gpu_numbering{*this};

 private:
  void DoubtWhatIsKnown(const std::string& model, const Error& error);

  Task on_change_;
};

}  // namespace tensorlease::daemon
