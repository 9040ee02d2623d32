// The real upstream. It joins the parts of this layer, and picks each request's route.
#pragma once

#include <functional>
#include <string>

#include "base/loop.h"
#include "broker/upstream.h"
#include "config/config.h"
#include "upstream/catalogue.h"
#include "upstream/gpu_numbering.h"
#include "upstream/grpc/route.h"
#include "upstream/http/route.h"
#include "upstream/model_control.h"
#include "upstream/monitor.h"
#include "upstream/registry.h"
#include "upstream/replaced_tritons.h"

namespace tensorlease::daemon {

class Triton final : public Upstream {
 public:
  // Keeps, of the regions of all daemons, those of this one and its predecessors.
  using SelectOwn = std::function<RegionList(RegionList)>;

  // `on_change` runs when Triton comes, goes, or may have lost regions.
  Triton(Loop& loop, const UpstreamConfig& config, SelectOwn select_own, Canary& canary,
         Task on_change);

  Result<> Available() const override { return monitor_.Available(); }
  Copies CopyPolicy() const override;
  bool SharesHostMemory() const override { return monitor_.CanaryRegistered(); }
  void Register(const std::string& name, const RegionAddress& address, Done<> done) override;
  void Unregister(const std::string& name, v1::MemoryKind kind, Done<> done) override {
    registry_.Unregister(name, kind, std::move(done));
  }
  void ConfirmFence(TimePoint sent, Task confirmed) override {
    replaced_.WhenAccountedFor(sent, std::move(confirmed));
  }
  void ListRegions(Done<RegionList> done) override;
  void EndSequence(const v1::InferRequest& ending, const Dispatch& dispatch, bool streams,
                   Done<> done) override;
  uint64_t SizeOfEnding(const v1::InferRequest& ending) const override;
  bool HasModel(const std::string& name) const override { return catalogue_.Has(name); }
  bool EnsemblesFailEarly() const override { return !monitor_.VersionIsAtLeast(2, 66); }

  // A recent description, or null.
  std::shared_ptr<const Model> KnownModel(const std::string& name, const std::string& version) {
    return catalogue_.Find(name, version);
  }
  void FetchModel(const std::string& name, const std::string& version,
                  Done<std::shared_ptr<const Model>> done);

  // Calls back only after it has returned. Returns a task that cancels the request, or null where
  // that cannot be done safely.
  Task Submit(const Submission& submission, ReplySink sink);
  // For a request that has one reply.
  bool SendsOverHttp(const Submission& submission) const;

  // See Readiness.
  void CheckReadiness(Duration deadline, Done<> done) {
    monitor_.CheckReadiness(deadline, std::move(done));
  }
  ModelControl& Models() { return models_; }
  // For calls that are passed through.
  GrpcClient& Client() { return grpc_; }
  void ForgetModels() { catalogue_.ForgetAll(); }
  void Report(v1::GetStatusResponse& status) const;

  // To stop, call Retire to unregister the canary, then Close to break open calls, then wait for
  // Idle.
  void Retire(Task done);
  void Close();
  bool Idle() const { return grpc_.Idle() && registry_.Idle() && replaced_.Idle(); }

 private:
  void OnChange();
  Task Route(const Submission& submission, ReplySink sink);
  void DoubtWhatIsKnown(const std::string& model, const Error& error);

  Scheduler& scheduler_;
  SelectOwn select_own_;
  std::string canary_name_;
  bool may_copy_;
  Task on_change_;
  GrpcClient grpc_;
  GrpcRoute grpc_route_;
  HttpRoute http_;
  Registry registry_;
  ReplacedTritons replaced_;
  Monitor monitor_;
  Catalogue catalogue_;
  ModelControl models_;
  GpuNumbering gpu_numbering_;
  v1::Counters counters_;
};

}  // namespace tensorlease::daemon
