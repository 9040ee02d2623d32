#include "api/checks.h"
#include "api/native/handlers.h"

namespace tensorlease::daemon {
namespace {

// For calls in which no model means all of them, or the server.
Result<> CheckModelIfNamed(const std::string& model, const std::string& version = "") {
  return model.empty() && version.empty() ? Result<>() : CheckModelName(model, version);
}

// A Ready call that is waiting.
struct ReadyWait {
  ApiContext& context;
  CallPtr call;
  v1::ReadyRequest request;
  TimePoint deadline;
  Timer next_poll;
};

void PollUntilReady(const std::shared_ptr<ReadyWait>& wait) {
  static constexpr Duration kPollInterval = std::chrono::milliseconds(50);
  Loop& loop = wait->context.loop;
  Triton& triton = wait->context.triton;
  auto on_checked = [&loop, wait](Result<> ready) {
    const Duration left = wait->deadline - loop.Now();
    if (!ready && left.count() > 0 && !wait->call->IsOver()) {
      wait->next_poll = loop.After(std::min(left, kPollInterval), [wait] { PollUntilReady(wait); });
      return;
    }
    v1::ReadyResponse response;
    response.set_ready(ready.has_value());
    if (!ready) {
      *response.mutable_obstacle() = std::move(ready.error());
    }
    wait->call->Respond(response);
  };
  // Give Triton time to answer, even if the caller asked not to wait.
  const auto time_left = std::max<Duration>(wait->deadline - loop.Now(), std::chrono::seconds(2));
  const v1::ReadyRequest& request = wait->request;
  if (Result<> available = triton.Available(); !available) {
    on_checked(std::move(available));
  } else if (request.strict() && request.model().empty()) {
    triton.CheckReadiness(time_left, on_checked);
  } else {
    triton.Models().CheckReady(request.model(), request.version(), time_left, on_checked);
  }
}

Result<> HandleReady(ApiContext& context, const CallPtr& call, const v1::ReadyRequest& request) {
  RETURN_IF_ERROR(CheckModelIfNamed(request.model(), request.version()));
  const TimePoint deadline = context.loop.Now() + DurationFromMicros(request.wait_us());
  const auto wait = std::make_shared<ReadyWait>(ReadyWait{context, call, request, deadline});
  call->OnAbandoned([wait](Abandonment, const Error&) { wait->next_poll.reset(); });
  PollUntilReady(wait);
  return {};
}

Result<> HandleListModels(ApiContext& context, const CallPtr& call,
                          const v1::ListModelsRequest& /*request*/) {
  RETURN_IF_ERROR(context.triton.Available());
  context.triton.Models().List(RespondTo<v1::ListModelsResponse>(call));
  return {};
}

Result<> HandleDescribeModel(ApiContext& context, const CallPtr& call,
                             const v1::DescribeModelRequest& request) {
  RETURN_IF_ERROR(CheckModelName(request.model(), request.version()));
  context.triton.FetchModel(request.model(), request.version(), [call](const auto& model) {
    if (!model) {
      call->Fail(model.error());
      return;
    }
    v1::DescribeModelResponse response;
    *response.mutable_model() = (*model)->info;
    response.set_config_json((*model)->config_json);
    call->Respond(std::move(response));
  });
  return {};
}

Result<> HandleGetModelStatistics(ApiContext& context, const CallPtr& call,
                                  const v1::GetModelStatisticsRequest& request) {
  RETURN_IF_ERROR(CheckModelIfNamed(request.model(), request.version()));
  RETURN_IF_ERROR(context.triton.Available());
  context.triton.Models().Statistics(
      request, RespondWith(call, &v1::GetModelStatisticsResponse::mutable_statistics_json));
  return {};
}

Result<> HandleLoadModel(ApiContext& context, const CallPtr& call,
                         const v1::LoadModelRequest& request) {
  RETURN_IF_ERROR(CheckAdministrator(*call, "load models"));
  RETURN_IF_ERROR(CheckModelName(request.model(), ""));
  RETURN_IF_ERROR(context.triton.Available());
  context.triton.Models().Load(request, Acknowledge<v1::LoadModelResponse>(call));
  return {};
}

Result<> HandleUnloadModel(ApiContext& context, const CallPtr& call,
                           const v1::UnloadModelRequest& request) {
  RETURN_IF_ERROR(CheckAdministrator(*call, "unload models"));
  RETURN_IF_ERROR(CheckModelName(request.model(), ""));
  RETURN_IF_ERROR(context.triton.Available());
  context.triton.Models().Unload(request, Acknowledge<v1::UnloadModelResponse>(call));
  return {};
}

Result<> HandleGetTraceSettings(ApiContext& context, const CallPtr& call,
                                const v1::GetTraceSettingsRequest& request) {
  RETURN_IF_ERROR(CheckModelIfNamed(request.model()));
  RETURN_IF_ERROR(context.triton.Available());
  context.triton.Models().Trace(request.model(), {},
                                RespondWith(call, &v1::GetTraceSettingsResponse::mutable_settings));
  return {};
}

Result<> HandleUpdateTraceSettings(ApiContext& context, const CallPtr& call,
                                   const v1::UpdateTraceSettingsRequest& request) {
  RETURN_IF_ERROR(CheckAdministrator(*call, "change trace settings"));
  RETURN_IF_ERROR(CheckModelIfNamed(request.model()));
  RETURN_IF_ERROR(context.triton.Available());
  context.triton.Models().Trace(
      request.model(), request.settings(),
      RespondWith(call, &v1::UpdateTraceSettingsResponse::mutable_settings));
  return {};
}

}  // namespace

void AddModelMethods(Router& router) {
  router.Add("Ready", HandleReady);
  router.Add("ListModels", HandleListModels);
  router.Add("DescribeModel", HandleDescribeModel);
  router.Add("GetModelStatistics", HandleGetModelStatistics);
  router.Add("LoadModel", HandleLoadModel);
  router.Add("UnloadModel", HandleUnloadModel);
  router.Add("GetTraceSettings", HandleGetTraceSettings);
  router.Add("UpdateTraceSettings", HandleUpdateTraceSettings);
}

}  // namespace tensorlease::daemon
