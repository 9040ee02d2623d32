#include "tensorlease/client.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "session_keeper.h"
#include "wire.h"

namespace tensorlease {
namespace {

using internal::Deadline;
using internal::ModelState;

constexpr std::string_view kDefaultSocket = "/run/tensorlease/tensorlease.sock";
constexpr std::size_t kLongestSocket = 102;

// Follows the rule in protocol.md, as the daemon does.
std::string DefaultSocket() {
  const uid_t uid = geteuid();
  if (uid != 0 && access("/run/tensorlease", F_OK) != 0) {
    const std::string usual = "/run/user/" + std::to_string(uid);
    for (const char* folder : std::array<const char*, 3>{std::getenv("XDG_RUNTIME_DIR"),
                                                         usual.c_str(), std::getenv("HOME")}) {
      if (struct stat file = {};
          folder != nullptr && stat(folder, &file) == 0 && file.st_uid == uid) {
        return std::string(folder) + "/.tensorlease/tensorlease.sock";
      }
    }
  }
  return std::string(kDefaultSocket);
}

std::string FindSocket(std::string path) {
  if (const char* variable = std::getenv("TENSORLEASE_SOCKET"); path.empty() && variable) {
    path = variable;
  }
  // The gRPC target for the same socket.
  for (const std::string_view scheme : {"unix://", "unix:"}) {
    if (path.starts_with(scheme)) {
      path.erase(0, scheme.size());
    }
  }
  if (path.empty()) {
    return DefaultSocket();
  }
  // It is dialled again later, perhaps from another directory.
  std::array<char, kLongestSocket> directory{};
  if (!path.starts_with('/') && getcwd(directory.data(), directory.size()) != nullptr) {
    const std::string absolute = std::string(directory.data()) + "/" + path;
    return absolute.size() <= kLongestSocket ? absolute : path;
  }
  return path;
}

template <typename Response, typename Message>
Response Call(const Client& client, std::string_view method, const Message& request,
              Duration timeout) {
  return StateOf(client)->template Call<Response>(method, request, Deadline(timeout));
}

v1::ReadyResponse AskReady(const Client& client, const std::string& model,
                           const ModelOptions& options) {
  v1::ReadyRequest request;
  request.set_model(model);
  request.set_version(options.version);
  request.set_wait_us(Deadline::Microseconds(options.wait));
  return StateOf(client)->Call<v1::ReadyResponse>("Ready", request,
                                                  internal::DeadlineForWait(options.wait));
}

// The daemon would take an empty name to mean Triton itself.
std::string Named(const std::string& model) {
  if (model.empty()) {
    throw internal::Refusal(Reason::kInvalidRequest, "the model's name is empty");
  }
  return model;
}

TraceSettings ReadSettings(const google::protobuf::Map<std::string, v1::TraceSetting>& wire) {
  TraceSettings settings;
  for (const auto& [name, setting] : wire) {
    settings[name].assign(setting.values().begin(), setting.values().end());
  }
  return settings;
}

}  // namespace

Client Connect(const ConnectOptions& options) {
  ConnectOptions resolved = options;
  resolved.socket = FindSocket(options.socket);
  resolved.name =
      internal::AsUtf8(options.name.empty() ? program_invocation_short_name : options.name);
  return Client(std::make_shared<internal::SessionKeeper>(std::move(resolved)));
}

Model Client::GetModel(const std::string& name, const ModelOptions& options) const {
  const v1::ReadyResponse response = AskReady(*this, Named(name), options);
  if (!response.ready()) {
    throw internal::FromWire(response.obstacle());
  }
  Model model(
      std::make_shared<const ModelState>(ModelState{StateOf(*this), name, options.version}));
  // Drops the plans that were made for an earlier model of this name.
  const Deadline deadline = internal::DeadlineForWait(options.wait);
  StateOf(*this)->InSession(deadline, [&](const auto& session) {
    session->plans().Describe(name, options.version, deadline);
  });
  return model;
}

std::vector<LeaseInfo> Client::ListLeases() const {
  const auto status =
      Call<v1::GetStatusResponse>(*this, "GetStatus", v1::GetStatusRequest(), kForever);
  const std::shared_ptr<internal::Session> session = StateOf(*this)->session();
  std::vector<LeaseInfo> leases;
  for (const v1::LeaseStatus& lease : status.leases()) {
    if (lease.session_id() == session->id() && lease.state() != "draining") {
      const bool on_host = lease.memory() == "host";
      leases.push_back({.id = lease.id(),
                        .byte_size = lease.byte_size(),
                        .memory = on_host ? Memory::kHost : Memory::kCuda,
                        .path = lease.path(),
                        .device = on_host ? "" : lease.memory(),
                        .fallback_reason = lease.fallback_reason()});
    }
  }
  return leases;
}

bool Client::Ready(Duration wait) const {
  return AskReady(*this, "", {.wait = wait}).ready();
}

bool Client::ModelReady(const std::string& name, const ModelOptions& options) const {
  return AskReady(*this, Named(name), options).ready();
}

std::vector<ModelEntry> Client::ListModels(Duration timeout) const {
  const auto response =
      Call<v1::ListModelsResponse>(*this, "ListModels", v1::ListModelsRequest(), timeout);
  std::vector<ModelEntry> models;
  for (const v1::ModelEntry& model : response.models()) {
    models.push_back({.name = model.name(),
                      .version = model.version(),
                      .ready = model.ready(),
                      .state = model.state(),
                      .reason = model.reason()});
  }
  return models;
}

std::string Client::Statistics(Duration timeout) const {
  const Model all(std::make_shared<const ModelState>(ModelState{StateOf(*this)}));
  return all.Statistics(timeout);
}

TraceSettings Client::GetTraceSettings(const std::string& model, Duration timeout) const {
  v1::GetTraceSettingsRequest request;
  request.set_model(model);
  return ReadSettings(
      Call<v1::GetTraceSettingsResponse>(*this, "GetTraceSettings", request, timeout).settings());
}

void Client::LoadModel(const std::string& name, const LoadOptions& options) const {
  v1::LoadModelRequest request;
  request.set_model(name);
  request.set_config_json(options.config_json);
  Call<v1::LoadModelResponse>(*this, "LoadModel", request, options.timeout);
  StateOf(*this)->session()->plans().Forget(name);
}

void Client::UnloadModel(const std::string& name, const UnloadOptions& options) const {
  v1::UnloadModelRequest request;
  request.set_model(name);
  request.set_unload_dependents(options.unload_dependents);
  Call<v1::UnloadModelResponse>(*this, "UnloadModel", request, options.timeout);
  StateOf(*this)->session()->plans().Forget(name);
}

TraceSettings Client::UpdateTraceSettings(const TraceSettings& changes, const std::string& model,
                                          Duration timeout) const {
  v1::UpdateTraceSettingsRequest request;
  request.set_model(model);
  for (const auto& [name, values] : changes) {
    (*request.mutable_settings())[name].mutable_values()->Assign(values.begin(), values.end());
  }
  return ReadSettings(
      Call<v1::UpdateTraceSettingsResponse>(*this, "UpdateTraceSettings", request, timeout)
          .settings());
}

void Client::Close() const {
  StateOf(*this)->Close();
}

}  // namespace tensorlease
