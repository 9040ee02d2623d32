#include "api/native/model_handlers.h"

#include "api/request_checks.h"

namespace tensorlease::daemon {
namespace {

// For calls in which no model means all of them, or the server.
Result<> CheckModelIfNamed(const std::string& model, const std::string& version = "") {
  return model.empty() && version.empty() ? Result<>() : CheckModelName(model, version);
}

template <typename Response>
Done<ModelControl::TraceSettings> RespondWithSettings(const CallPtr& call) {
  return RespondTo<Response, ModelControl::TraceSettings>(
      call, [](Response& response, auto settings) { response.mutable_settings()->swap(settings); });
}

}  // namespace

// A Ready call that is waiting.
struct ModelHandlers::Wait {
  CallPtr call;
  v1::ReadyRequest request;
  TimePoint deadline;
  Timer next_poll;
};

ModelHandlers::ModelHandlers(Router& router, Scheduler& scheduler, Triton& triton)
    : scheduler_(scheduler), triton_(triton) {
  router.Add("Ready", this, &ModelHandlers::Ready);
  router.Add("ListModels", this, &ModelHandlers::ListModels);
  router.Add("DescribeModel", this, &ModelHandlers::DescribeModel);
  router.Add("GetModelStatistics", this, &ModelHandlers::GetModelStatistics);
  router.Add("LoadModel", this, &ModelHandlers::LoadModel);
  router.Add("UnloadModel", this, &ModelHandlers::UnloadModel);
  router.Add("GetTraceSettings", this, &ModelHandlers::GetTraceSettings);
  router.Add("UpdateTraceSettings", this, &ModelHandlers::UpdateTraceSettings);
}

bool ModelHandlers::Admit(const CallPtr& call, std::initializer_list<Result<>> checks) const {
  const auto* failed = std::ranges::find(checks, false, &Result<>::has_value);
  const Result<> verdict = failed != checks.end() ? *failed : triton_.Available();
  if (!verdict) {
    call->Fail(verdict.error());
  }
  return verdict.has_value();
}

void ModelHandlers::Ready(const CallPtr& call, const v1::ReadyRequest& request) {
  if (Result<> named = CheckModelIfNamed(request.model(), request.version()); !named) {
    call->Fail(std::move(named.error()));
    return;
  }
  const auto wait = std::make_shared<Wait>(
      Wait{.call = call,
           .request = request,
           .deadline = scheduler_.Now() + DurationFromMicros(request.wait_us())});
  call->OnAbandoned([wait](Abandonment, const Error&) { wait->next_poll.reset(); });
  Poll(wait);
}

void ModelHandlers::Poll(const std::shared_ptr<Wait>& wait) {
  static constexpr Duration kPollInterval = std::chrono::milliseconds(50);
  auto on_checked = [this, wait](Result<> ready) {
    const Duration left = wait->deadline - scheduler_.Now();
    if (!ready && left.count() > 0 && !wait->call->IsOver()) {
      wait->next_poll =
          scheduler_.After(std::min(left, kPollInterval), [this, wait] { Poll(wait); });
      return;
    }
    v1::ReadyResponse response;
    response.set_ready(ready.has_value());
    if (!ready) {
      *response.mutable_obstacle() = std::move(ready.error());
    }
    wait->call->Respond(response);
  };
  if (Result<> available = triton_.Available()) {
    // Give Triton time to answer, even if the caller asked not to wait.
    const Duration time_left =
        std::max<Duration>(wait->deadline - scheduler_.Now(), std::chrono::seconds(2));
    if (wait->request.strict() && wait->request.model().empty()) {
      triton_.CheckReadiness(time_left, on_checked);
    } else {
      triton_.Models().CheckReady(wait->request.model(), wait->request.version(), time_left,
                                  on_checked);
    }
  } else {
    on_checked(std::move(available));
  }
}

void ModelHandlers::ListModels(const CallPtr& call, const v1::ListModelsRequest& /*request*/) {
  if (Admit(call, {})) {
    triton_.Models().List(RespondTo<v1::ListModelsResponse>(call));
  }
}

void ModelHandlers::DescribeModel(const CallPtr& call, const v1::DescribeModelRequest& request) {
  using Described = std::shared_ptr<const Model>;
  const auto wrap = [](v1::DescribeModelResponse& response, const Described& model) {
    *response.mutable_model() = model->info;
    response.set_config_json(model->config_json);
  };
  if (Admit(call, {CheckModelName(request.model(), request.version())})) {
    triton_.FetchModel(request.model(), request.version(),
                       RespondTo<v1::DescribeModelResponse, Described>(call, wrap));
  }
}

void ModelHandlers::GetModelStatistics(const CallPtr& call,
                                       const v1::GetModelStatisticsRequest& request) {
  const auto wrap = [](v1::GetModelStatisticsResponse& response, std::string json) {
    response.set_statistics_json(std::move(json));
  };
  if (Admit(call, {CheckModelIfNamed(request.model(), request.version())})) {
    triton_.Models().Statistics(request,
                                RespondTo<v1::GetModelStatisticsResponse, std::string>(call, wrap));
  }
}

void ModelHandlers::LoadModel(const CallPtr& call, const v1::LoadModelRequest& request) {
  if (Admit(call,
            {CheckAdministrator(*call, "load models"), CheckModelName(request.model(), "")})) {
    triton_.Models().Load(request, Acknowledge<v1::LoadModelResponse>(call));
  }
}

void ModelHandlers::UnloadModel(const CallPtr& call, const v1::UnloadModelRequest& request) {
  if (Admit(call,
            {CheckAdministrator(*call, "unload models"), CheckModelName(request.model(), "")})) {
    triton_.Models().Unload(request, Acknowledge<v1::UnloadModelResponse>(call));
  }
}

void ModelHandlers::GetTraceSettings(const CallPtr& call,
                                     const v1::GetTraceSettingsRequest& request) {
  if (Admit(call, {CheckModelIfNamed(request.model())})) {
    triton_.Models().Trace(request.model(), {},
                           RespondWithSettings<v1::GetTraceSettingsResponse>(call));
  }
}

void ModelHandlers::UpdateTraceSettings(const CallPtr& call,
                                        const v1::UpdateTraceSettingsRequest& request) {
  if (Admit(call, {CheckAdministrator(*call, "change trace settings"),
                   CheckModelIfNamed(request.model())})) {
    triton_.Models().Trace(request.model(), request.settings(),
                           RespondWithSettings<v1::UpdateTraceSettingsResponse>(call));
  }
}

}  // namespace tensorlease::daemon
