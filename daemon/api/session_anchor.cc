#include "api/session_anchor.h"

#include "base/random.h"

namespace tensorlease::daemon {
namespace {

// Owned by its session, which may outlive the call.
class Anchor final : public SessionObserver {
 public:
  Anchor(CallPtr call, Fd pidfd) : call_(std::move(call)), pidfd_(std::move(pidfd)) {}

  void Bind(Loop& loop, Broker& broker, SessionId id) {
    call_->OnAbandoned([&broker, id, sees_process = !!pidfd_](Abandonment, const Error& cause) {
      broker.EndSession(id, cause);
      // Where the process cannot be seen, its stream stands for it.
      if (!sees_process) {
        broker.ClientExited(id);
      }
    });
    if (pidfd_) {
      exit_watch_ = loop.WatchDescriptor(pidfd_.Get(), [this, &broker, id](Watch::Events) {
        exit_watch_.reset();
        broker.ClientExited(id);
      });
    }
  }

  void Notify(const v1::OpenSessionResponse& event) override {
    if (call_ == nullptr) {
      return;
    }
    if (!event.has_trim()) {
      call_->Send(event, [] {});
    } else if (!std::exchange(*trim_unread_, true)) {
      // One is enough for a client that is not reading.
      call_->Send(event, [unread = trim_unread_] { *unread = false; });
    }
  }

  void Ended(const Error& cause) override { std::exchange(call_, nullptr)->Fail(cause); }

 private:
  CallPtr call_;
  Fd pidfd_;
  std::unique_ptr<Subscription> exit_watch_;
  std::shared_ptr<bool> trim_unread_ = std::make_shared<bool>(false);
};

}  // namespace

void AnchorSession(Loop& loop, Broker& broker, const CallPtr& call, const std::string& name) {
  Result<Fd> pidfd = OpenPidfd(call->From());
  if (!pidfd) {
    call->Fail(std::move(pidfd.error()));
    return;
  }
  const std::string token = fmt::format("{:016x}{:016x}", RandomNumber(), RandomNumber());
  auto owned = std::make_unique<Anchor>(call, std::move(*pidfd));
  Anchor& anchor = *owned;
  Result<SessionId> id = broker.OpenSession(call->Who(), name, token, std::move(owned));
  if (!id) {
    call->Fail(std::move(id.error()));
    return;
  }
  anchor.Bind(loop, broker, *id);

  v1::OpenSessionResponse event;
  event.mutable_opened()->set_session(token);
  event.mutable_opened()->set_session_id(Number(*id));
  event.mutable_opened()->set_daemon_version(TENSORLEASE_VERSION);
  anchor.Notify(event);
}

}  // namespace tensorlease::daemon
