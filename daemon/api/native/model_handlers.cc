// The calls about models. They touch no shared memory, and so bypass the broker.
#include <algorithm>
#include <tuple>

#include "api/checks.h"
#include "api/native/handlers.h"
#include "base/proto_json.h"
#include "base/text.h"
#include "upstream/catalogue.h"

namespace tensorlease::daemon {
namespace {

// For calls in which no model means all of them, or the server.
Result<> CheckModelIfNamed(const std::string& model, const std::string& version = "") {
  return model.empty() && version.empty() ? Result<>() : CheckModelName(model, version);
}

// Calls Triton, and responds with what `convert` makes of its reply.
template <typename Reply>
Result<> AskTriton(Triton& triton, const CallPtr& call, const char* method, const Message& request,
                   auto convert) {
  RETURN_IF_ERROR(triton.Available());
  triton.grpc.Call<Reply>(method, request, {}, [call, convert](const Result<Reply>& reply) {
    reply ? call->Respond(convert(*reply)) : call->Fail(reply.error());
  });
  return {};
}

// Fails with the reason why the model is not ready. With no model, checks that Triton is live.
void CheckReady(Triton& triton, const inference::ModelName& model, Duration deadline, Done<> done) {
  auto on_reply = [&triton, model, done = std::move(done)](const auto& verdict) mutable {
    const bool is_restricted = !verdict && IsRestricted(verdict.error());
    if (is_restricted && !model.name().empty()) {
      // Only a model that is ready can be described.
      triton.catalogue.Fetch(
          model.name(), model.version(),
          [done = std::move(done)](const auto& found) mutable { done(WithoutValue(found)); });
    } else if (!verdict || verdict->holds()) {
      done(is_restricted ? Result<>() : WithoutValue(verdict));
    } else if (model.name().empty()) {
      done(Fail(v1::REASON_UPSTREAM_UNAVAILABLE, "Triton says that it is not live"));
    } else {
      done(Fail(v1::REASON_MODEL_UNAVAILABLE, "model {}{}{} is unknown to Triton, or not loaded",
                Quoted(model.name()), model.version().empty() ? "" : " version ", model.version()));
    }
  };
  // ServerReady would say no for as long as any one model is broken.
  triton.grpc.Call<inference::Verdict>(model.name().empty() ? "ServerLive" : "ModelReady", model,
                                       deadline, std::move(on_reply));
}

// A Ready call that is waiting.
struct ReadyWait {
  CallPtr call;
  v1::ReadyRequest request;
  TimePoint deadline;
  Timer next_poll;
};

void PollUntilReady(Triton& triton, const std::shared_ptr<ReadyWait>& wait) {
  static constexpr Duration kPollInterval = std::chrono::milliseconds(50);
  auto on_checked = [&triton, wait](Result<> ready) {
    const Duration left = wait->deadline - triton.loop.Now();
    if (!ready && left.count() > 0 && !wait->call->IsOver()) {
      wait->next_poll = triton.loop.After(std::min(left, kPollInterval),
                                          [&triton, wait] { PollUntilReady(triton, wait); });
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
  const auto left = std::max<Duration>(wait->deadline - triton.loop.Now(), std::chrono::seconds(2));
  const v1::ReadyRequest& request = wait->request;
  if (Result<> available = triton.Available(); !available) {
    on_checked(std::move(available));
  } else if (request.strict() && request.model().empty()) {
    triton.monitor.CheckReadiness(left, on_checked);
  } else {
    CheckReady(triton, NameModel(request.model(), request.version()), left, on_checked);
  }
}

Result<> HandleReady(ApiContext& context, const CallPtr& call, const v1::ReadyRequest& request) {
  RETURN_IF_ERROR(CheckModelIfNamed(request.model(), request.version()));
  const TimePoint deadline = context.loop.Now() + DurationFromMicros(request.wait_us());
  const auto wait = std::make_shared<ReadyWait>(ReadyWait{call, request, deadline});
  call->OnAbandoned([wait](Abandonment, const Error&) { wait->next_poll.reset(); });
  PollUntilReady(context.triton, wait);
  return {};
}

v1::ListModelsResponse ToModelList(const inference::RepositoryIndexResponse& index) {
  v1::ListModelsResponse list;
  for (const auto& model : index.models()) {
    v1::ModelEntry& entry = *list.add_models();
    entry.set_name(model.name());
    entry.set_version(model.version());
    entry.set_ready(model.state() == "READY");
    entry.set_state(model.state());
    entry.set_reason(model.reason());
  }
  // Versions are numbers, so the shorter is the smaller.
  const auto order = [](const v1::ModelEntry* entry) {
    return std::tuple<std::string_view, size_t, std::string_view>(
        entry->name(), entry->version().size(), entry->version());
  };
  std::sort(list.mutable_models()->pointer_begin(), list.mutable_models()->pointer_end(),
            [&](const auto* left, const auto* right) { return order(left) < order(right); });
  return list;
}

Result<> HandleListModels(ApiContext& context, const CallPtr& call,
                          const v1::ListModelsRequest& /*request*/) {
  return AskTriton<inference::RepositoryIndexResponse>(context.triton, call, "RepositoryIndex",
                                                       inference::Empty(), ToModelList);
}

Result<> HandleDescribeModel(ApiContext& context, const CallPtr& call,
                             const v1::DescribeModelRequest& request) {
  RETURN_IF_ERROR(CheckModelName(request.model(), request.version()));
  context.triton.catalogue.Fetch(request.model(), request.version(), [call](const auto& model) {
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
  const auto convert = [](const inference::ModelStatisticsResponse& statistics) {
    v1::GetModelStatisticsResponse response;
    response.set_statistics_json(ToJson(statistics));
    return response;
  };
  return AskTriton<inference::ModelStatisticsResponse>(
      context.triton, call, "ModelStatistics", NameModel(request.model(), request.version()),
      convert);
}

template <typename Response>
Result<> ChangeModel(Triton& triton, const CallPtr& call, const char* method,
                     const inference::RepositoryModelRequest& request) {
  RETURN_IF_ERROR(CheckModelName(request.model_name(), ""));
  return AskTriton<inference::Empty>(triton, call, method, request, [&triton](const auto&) {
    // Loading or unloading one model may change the ensembles and steps around it too.
    triton.catalogue.ForgetAll();
    return Response();
  });
}

Result<> HandleLoadModel(ApiContext& context, const CallPtr& call,
                         const v1::LoadModelRequest& request) {
  RETURN_IF_ERROR(CheckAdministrator(*call, "load models"));
  inference::RepositoryModelRequest load;
  load.set_model_name(request.model());
  if (!request.config_json().empty()) {
    (*load.mutable_parameters())["config"].set_string_param(request.config_json());
  }
  return ChangeModel<v1::LoadModelResponse>(context.triton, call, "RepositoryModelLoad", load);
}

Result<> HandleUnloadModel(ApiContext& context, const CallPtr& call,
                           const v1::UnloadModelRequest& request) {
  RETURN_IF_ERROR(CheckAdministrator(*call, "unload models"));
  inference::RepositoryModelRequest unload;
  unload.set_model_name(request.model());
  (*unload.mutable_parameters())["unload_dependents"].set_bool_param(request.unload_dependents());
  return ChangeModel<v1::UnloadModelResponse>(context.triton, call, "RepositoryModelUnload",
                                              unload);
}

// With no changes, it only reads.
template <typename Response>
Result<> Trace(Triton& triton, const CallPtr& call, const std::string& model,
               const google::protobuf::Map<std::string, v1::TraceSetting>& changes) {
  RETURN_IF_ERROR(CheckModelIfNamed(model));
  inference::TraceSettings request;
  request.set_model_name(model);
  for (const auto& [name, setting] : changes) {
    *(*request.mutable_settings())[name].mutable_value() = setting.values();
  }
  const auto convert = [](const inference::TraceSettings& reply) {
    Response response;
    for (const auto& [name, setting] : reply.settings()) {
      *(*response.mutable_settings())[name].mutable_values() = setting.value();
    }
    return response;
  };
  return AskTriton<inference::TraceSettings>(triton, call, "TraceSetting", request, convert);
}

Result<> HandleGetTraceSettings(ApiContext& context, const CallPtr& call,
                                const v1::GetTraceSettingsRequest& request) {
  return Trace<v1::GetTraceSettingsResponse>(context.triton, call, request.model(), {});
}

Result<> HandleUpdateTraceSettings(ApiContext& context, const CallPtr& call,
                                   const v1::UpdateTraceSettingsRequest& request) {
  RETURN_IF_ERROR(CheckAdministrator(*call, "change trace settings"));
  return Trace<v1::UpdateTraceSettingsResponse>(context.triton, call, request.model(),
                                                request.settings());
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
