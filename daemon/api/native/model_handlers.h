// Handles the methods about models by calling the upstream.
#pragma once

#include "api/transport/router.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {

class ModelHandlers {
 public:
  ModelHandlers(Router& router, Scheduler& scheduler, Triton& triton);

 private:
  struct Wait;

  void Ready(const CallPtr& call, const v1::ReadyRequest& request);
  void ListModels(const CallPtr& call, const v1::ListModelsRequest& request);
  void DescribeModel(const CallPtr& call, const v1::DescribeModelRequest& request);
  void GetModelStatistics(const CallPtr& call, const v1::GetModelStatisticsRequest& request);
  void LoadModel(const CallPtr& call, const v1::LoadModelRequest& request);
  void UnloadModel(const CallPtr& call, const v1::UnloadModelRequest& request);
  void GetTraceSettings(const CallPtr& call, const v1::GetTraceSettingsRequest& request);
  void UpdateTraceSettings(const CallPtr& call, const v1::UpdateTraceSettingsRequest& request);

  void Poll(const std::shared_ptr<Wait>& wait);
  // Fails the call, and returns false, if a check failed or Triton is down.
  bool Admit(const CallPtr& call, std::initializer_list<Result<>> checks) const;

  Scheduler& scheduler_;
  Triton& triton_;
};

}  // namespace tensorlease::daemon
