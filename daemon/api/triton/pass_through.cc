// Sends a call on to Triton unchanged, and its answer back. Calls that change the server are for
// administrators. A method that the daemon does not know may stream either way.
#include <algorithm>
#include <array>
#include <cctype>

#include "api/triton/triton_api.h"

namespace tensorlease::daemon {
namespace {

// This message declares no fields, so protobuf preserves all of them as unknown fields.
using AnyMessage = inference::Empty;

enum class Effect : uint8_t { kReads, kChangesModels, kReadsOrChangesSettings, kUnknown };

Effect EffectOf(std::string_view method) {
  constexpr auto kReading = std::to_array<std::string_view>(
      {"ServerLive", "ServerReady", "ServerMetadata", "ModelReady", "ModelMetadata", "ModelConfig",
       "ModelStatistics", "RepositoryIndex"});
  if (std::ranges::count(kReading, method) > 0) {
    return Effect::kReads;
  }
  if (method == "RepositoryModelLoad" || method == "RepositoryModelUnload") {
    return Effect::kChangesModels;
  }
  return method == "TraceSetting" || method == "LogSettings" ? Effect::kReadsOrChangesSettings
                                                             : Effect::kUnknown;
}

Result<> CheckMayCall(const Call& call, const std::string& method, const std::string& request) {
  // Another spelling of a known method must not get past the daemon.
  if (!std::ranges::all_of(method, [](unsigned char c) { return std::isalnum(c) || c == '_'; })) {
    return Failure(UnknownMethod(method));
  }
  const Effect effect = EffectOf(method);
  if (effect == Effect::kChangesModels) {
    return CheckAdministrator(call, "load or unload models");
  }
  inference::SettingsRequest parsed;
  if (effect == Effect::kReadsOrChangesSettings &&
      (!parsed.ParseFromString(request) || !parsed.settings().empty())) {
    return CheckAdministrator(call, "change Triton's settings");
  }
  return {};
}

// Carries messages both ways, one at a time in each.
class Pipe : public std::enable_shared_from_this<Pipe> {
 public:
  Pipe(GrpcCallPtr call, std::shared_ptr<GrpcStream> upstream)
      : call_(std::move(call)), upstream_(std::move(upstream)) {}

  void Start(const GrpcMessage& first) {
    call_->OnAbandoned([self = shared_from_this()](Abandonment, const Error&) {
      self->upstream_->Cancel();
      self->Resume();
    });
    SendUp(first);
    ReadDown();
  }

 private:
  void SendUp(const GrpcMessage& message) {
    upstream_->Write(message, [self = shared_from_this()](bool written) {
      if (written) {
        self->call_->Receive(std::bind_front(&Pipe::OnReceived, self));
      }
    });
  }

  void OnReceived(std::optional<std::string> bytes) {
    if (bytes) {
      SendUp(GrpcMessage(std::move(*bytes)));
    } else {
      upstream_->CloseWrites();
    }
  }

  void ReadDown() { upstream_->Read(std::bind_front(&Pipe::OnRead, shared_from_this())); }

  void OnRead(std::optional<GrpcMessage> bytes) {
    AnyMessage reply;
    if (!bytes) {
      upstream_->Finish([call = call_](const GrpcStatus& status) { call->FinishWith(status); });
    } else if (call_->IsOver() || !bytes->ParseInto(reply)) {
      ReadDown();
    } else {
      paused_ = true;
      call_->Send(std::move(reply), IfAlive(weak_from_this(), &Pipe::Resume));
    }
  }

  void Resume() {
    if (std::exchange(paused_, false)) {
      ReadDown();
    }
  }

  GrpcCallPtr call_;
  std::shared_ptr<GrpcStream> upstream_;
  bool paused_ = false;
};

}  // namespace

void PassThrough(Triton& triton, const std::string& method, const GrpcCallPtr& call,
                 std::string first_message) {
  // Report Triton as unavailable until the daemon itself would send it requests.
  const Result<> allowed =
      CheckMayCall(*call, method, first_message).and_then([&] { return triton.Available(); });
  if (!allowed) {
    call->Fail(allowed.error());
    return;
  }
  const GrpcMessage request(std::move(first_message));
  const Effect effect = EffectOf(method);
  const GrpcClient::Options options = {
      .inference = true,
      .headers = call->OwnHeaders(),
      .with_configured_headers = effect != Effect::kUnknown || call->Who().administrator};
  if (effect == Effect::kUnknown) {
    std::make_shared<Pipe>(call, triton.grpc.OpenStream(method, options))->Start(request);
    return;
  }

  auto on_reply = [&triton, call, effect](const GrpcStatus& status, GrpcMessage bytes) {
    if (effect == Effect::kChangesModels) {
      triton.catalogue.ForgetAll();
    }
    if (AnyMessage response; status.IsOk() && bytes.ParseInto(response)) {
      call->Respond(std::move(response));
    } else {
      call->FinishWith(status.IsOk() ? GrpcStatus::Unparsable() : status);
    }
  };
  Task cancel = triton.grpc.Exchange(method, request, options, on_reply);
  call->OnAbandoned([cancel = std::move(cancel)](Abandonment, const Error&) mutable { cancel(); });
}

}  // namespace tensorlease::daemon
