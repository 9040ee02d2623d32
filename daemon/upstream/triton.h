// The real upstream. It joins the parts of this layer, and picks each request's route.
#pragma once

#include <functional>
#include <string>

#include "base/loop.h"
#include "broker/upstream.h"
#include "config/config.h"
#include "upstream/catalogue.h"
#include "upstream/grpc_client.h"
#include "upstream/http_route.h"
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
  void Unregister(const std::string& name, v1::MemoryKind kind, Done<> done) override;
  void ConfirmFence(TimePoint sent, Task confirmed) override;
  void ListRegions(Done<RegionList> done) override;
  std::shared_ptr<const Model> KnownModel(const std::string& name,
                                          const std::string& version) override;
  void FetchModel(const std::string& name, const std::string& version,
                  Done<std::shared_ptr<const Model>> done) override;
  Task Infer(const Submission& submission, Done<v1::InferResponse> done) override;
  Task Stream(const Submission& submission, ResponseSink sink, Done<> done) override;
  bool EnsemblesFailEarly() const override { return !monitor_.VersionIsAtLeast(2, 66); }

  ModelControl& Models() { return models_; }
  // For calls that are passed through.
  GrpcClient& Client() { return grpc_; }
  void ForgetModels() { catalogue_.ForgetAll(); }
  void Report(v1::GetStatusResponse& status) const;

  // Stopping: take the canary back, then break what is still open, then wait for Idle.
  void Retire(Task done) { monitor_.Retire(std::move(done)); }
  void Close();
  bool Idle() const { return grpc_.Idle() && registry_.Idle() && replaced_.Idle(); }

 private:
  void OnChange();
  Task InferOverGrpc(const Submission& submission, Done<v1::InferResponse> done);
  template <typename T>
  Done<T> LearningFromErrors(const Submission& submission, Done<T> done);
  void DoubtWhatIsKnown(const std::string& model, const Error& error);

  Scheduler& scheduler_;
  SelectOwn select_own_;
  std::string canary_name_;
  bool may_copy_;
  Task on_change_;
  GrpcClient grpc_;
  HttpRoute http_;
  Registry registry_;
  ReplacedTritons replaced_;
  Monitor monitor_;
  Catalogue catalogue_;
  ModelControl models_;
  v1::Counters counters_;
};

}  // namespace tensorlease::daemon
