#include "upstream/model_control.h"

#include <algorithm>
#include <tuple>

#include "base/proto_json.h"
#include "base/text.h"
#include "inference/inference.pb.h"
#include "inference/model_control.pb.h"

namespace tensorlease::daemon {
namespace {

inference::ModelName NameOf(const std::string& model, const std::string& version) {
  inference::ModelName name;
  name.set_name(model);
  name.set_version(version);
  return name;
}

Failure NotReady(const std::string& model, const std::string& version) {
  if (model.empty()) {
    return Fail(v1::REASON_UPSTREAM_UNAVAILABLE, "Triton says that it is not live");
  }
  return Fail(v1::REASON_MODEL_UNAVAILABLE, "model {}{}{} is unknown to Triton, or not loaded",
              Quoted(model), version.empty() ? "" : " version ", version);
}

Result<v1::ListModelsResponse> ToList(const inference::RepositoryIndexResponse& index) {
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

Result<ModelControl::TraceSettings> ToSettings(const inference::TraceSettings& reply) {
  ModelControl::TraceSettings settings;
  for (const auto& [name, setting] : reply.settings()) {
    *settings[name].mutable_values() = setting.value();
  }
  return settings;
}

// Loading or unloading one model may change the ensembles and steps around it too.
auto ForgetModels(Catalogue& catalogue) {
  return [&catalogue](const inference::Empty&) -> Result<> {
    catalogue.ForgetAll();
    return {};
  };
}

}  // namespace

template <typename Response, typename T, typename Convert>
void ModelControl::Call(const char* method, const GrpcClient::Message& request, Convert convert,
                        Done<T> done) {
  client_.Call<Response>(
      method, request, {},
      [convert = std::move(convert), done = std::move(done)](Reply<Response> reply) mutable {
        done(std::move(reply).map_error(ClassifyControl).and_then(convert));
      });
}

void ModelControl::CheckReady(const std::string& model, const std::string& version,
                              Duration deadline, Done<> done) {
  auto on_reply = [this, model, version,
                   done = std::move(done)](const Reply<inference::Verdict>& verdict) mutable {
    if (verdict) {
      done(verdict->holds() ? Result<>() : NotReady(model, version));
    } else if (!IsRestricted(verdict.error())) {
      done(Failure(ClassifyControl(verdict.error())));
    } else if (model.empty()) {
      done({});
    } else {
      // Only a model that is ready can be described.
      catalogue_.Fetch(model, version, [done = std::move(done)](const auto& described) mutable {
        done(described ? Result<>() : Forward(described));
      });
    }
  };
  // ServerReady would say no for as long as any one model is broken.
  client_.Call<inference::Verdict>(model.empty() ? "ServerLive" : "ModelReady",
                                   NameOf(model, version), {.deadline = deadline},
                                   std::move(on_reply));
}

void ModelControl::List(Done<v1::ListModelsResponse> done) {
  Call<inference::RepositoryIndexResponse>("RepositoryIndex", inference::Empty(), ToList,
                                           std::move(done));
}

void ModelControl::Statistics(const v1::GetModelStatisticsRequest& request,
                              Done<std::string> done) {
  Call<inference::ModelStatisticsResponse>(
      "ModelStatistics", NameOf(request.model(), request.version()),
      [](const auto& statistics) -> Result<std::string> { return ToJson(statistics); },
      std::move(done));
}

void ModelControl::Load(const v1::LoadModelRequest& request, Done<> done) {
  inference::RepositoryModelRequest load;
  load.set_model_name(request.model());
  if (!request.config_json().empty()) {
    (*load.mutable_parameters())["config"].set_string_param(request.config_json());
  }
  Call<inference::Empty>("RepositoryModelLoad", load, ForgetModels(catalogue_), std::move(done));
}

void ModelControl::Unload(const v1::UnloadModelRequest& request, Done<> done) {
  inference::RepositoryModelRequest unload;
  unload.set_model_name(request.model());
  (*unload.mutable_parameters())["unload_dependents"].set_bool_param(request.unload_dependents());
  Call<inference::Empty>("RepositoryModelUnload", unload, ForgetModels(catalogue_),
                         std::move(done));
}

void ModelControl::Trace(const std::string& model, const TraceSettings& changes,
                         Done<TraceSettings> done) {
  inference::TraceSettings request;
  request.set_model_name(model);
  for (const auto& [name, setting] : changes) {
    *(*request.mutable_settings())[name].mutable_value() = setting.values();
  }
  Call<inference::TraceSettings>("TraceSetting", request, ToSettings, std::move(done));
}

}  // namespace tensorlease::daemon
