#include "api/transport/session_anchor.h"

#include <functional>

#include "api/transport/process.h"

namespace tensorlease::daemon {
namespace {

// Owned by its session, which may outlive the call.
class Anchor final : public SessionObserver {
 public:
  // `call` is null for a session that has no stream, and `pidfd` may be empty.
  Anchor(ApiContext& context, CallPtr call, Fd pidfd)
      : loop_(context.loop),
        broker_(context.broker),
        call_(std::move(call)),
        pidfd_(std::move(pidfd)) {}

  // Opens or resumes a session that this anchor then belongs to.
  static Result<const Session*> Open(std::unique_ptr<Anchor> owned, ClientIdentity client,
                                     const v1::Holdings* keep = nullptr) {
    client.process_mark = MarkOfProcess(client.caller.pid);
    client.unit = UnitOf(client.caller.pid);
    Anchor& anchor = *owned;
    ASSIGN_OR_RETURN(session, anchor.broker_.OpenSession(client, std::move(owned), keep));
    anchor.WatchClient(session->id);
    return session;
  }

  void WatchClient(SessionId id) {
    id_ = id;
    if (pidfd_) {
      watch_ = loop_.WatchDescriptor(pidfd_.Get(), [this](Watch::Events) {
        watch_.reset();
        broker_.ClientExited(id_, ClientExit::kSeen);
      });
    }
    if (call_ != nullptr) {
      call_->OnAbandoned(std::bind_front(&Anchor::EndSession, this));
    }
  }

  void ExpireAfter(Duration grace) {
    watch_ = loop_.After(grace, [&broker = broker_, id = id_] {
      broker.EndSession(id,
                        MakeError(v1::REASON_CANCELLED, "its client did not resume it in time"));
      broker.ClientExited(id, ClientExit::kPresumed);
    });
  }

  void Notify(const v1::OpenSessionResponse& event) override {
    if (call_ == nullptr) {
      return;
    }
    if (!event.has_trim()) {
      call_->Send(event, [] {});
    } else if (!std::exchange(*trim_unread_, true)) {
      // Queue at most one trim event, in case the client is not reading.
      call_->Send(event, [unread = trim_unread_] { *unread = false; });
    }
  }

  void Ended(const Error& cause) override {
    if (const CallPtr call = std::exchange(call_, nullptr)) {
      call->Fail(cause);
      // With no stream or process to watch, free the client's GPU memory after a timeout.
      if (!pidfd_) {
        watch_ = loop_.After(std::chrono::seconds(30), [&broker = broker_, id = id_] {
          broker.ClientExited(id, ClientExit::kPresumed);
        });
      }
    }
  }

 private:
  void EndSession(Abandonment how, const Error& cause) {
    // Ending the session may destroy the anchor.
    Broker& broker = broker_;
    const SessionId id = id_;
    const bool sees_process = !!pidfd_;
    broker.EndSession(id, cause, DepartureOf(how));
    // If we cannot watch the process, treat the end of its stream as its exit.
    if (!sees_process) {
      broker.ClientExited(id, ClientExit::kPresumed);
    }
  }

  Departure DepartureOf(Abandonment how) const {
    if (how != Abandonment::kDisconnected) {
      return how == Abandonment::kCancelled ? Departure::kClosed : Departure::kUnknown;
    }
    const uint32_t pid = call_->Who().pid;
    if (IsExiting(pid, pidfd_)) {
      return Departure::kExited;
    }
    return pid != 0 ? Departure::kClosed : Departure::kUnknown;
  }

  Loop& loop_;
  Broker& broker_;
  SessionId id_{};
  CallPtr call_;
  Fd pidfd_;
  std::unique_ptr<Subscription> watch_;
  std::shared_ptr<bool> trim_unread_ = std::make_shared<bool>(false);
};

}  // namespace

Result<const Session*> SessionOfProcess(ApiContext& context, PeerConnection& peer) {
  Broker& broker = context.broker;
  if (const Session* known = broker.FindSession(peer.process_session)) {
    return known;
  }
  ASSIGN_OR_RETURN(pidfd, OpenPidfd(peer.socket, peer.caller.pid));
  const std::string key = KeyOfProcess(peer.caller.pid, pidfd);
  const Session* found = key.empty() ? nullptr : broker.FindSessionOf(peer.caller, key);
  if (found != nullptr && !found->awaiting_resume) {
    peer.process_session = found->token;
    return found;
  }
  const ClientIdentity client = {.caller = peer.caller,
                                 .name = CommandOf(peer.caller.pid),
                                 .token = found != nullptr ? found->token : "",
                                 .process_key = key.empty() ? "a connection" : key};
  auto anchor = std::make_unique<Anchor>(context, nullptr, key.empty() ? Fd() : std::move(pidfd));
  ASSIGN_OR_RETURN(session, Anchor::Open(std::move(anchor), client));
  if (key.empty()) {
    peer.on_closed.emplace_back(
        [&broker, id = session->id] { broker.ClientExited(id, ClientExit::kPresumed); });
  }
  peer.process_session = session->token;
  return session;
}

Result<> AnchorSession(ApiContext& context, const CallPtr& call,
                       const v1::OpenSessionRequest& request) {
  ASSIGN_OR_RETURN(pidfd, OpenPidfd(call->From().socket, call->Who().pid));
  return WithoutValue(
      Anchor::Open(std::make_unique<Anchor>(context, call, std::move(pidfd)),
                   {.caller = call->Who(), .name = request.name(), .token = request.resume()},
                   request.has_keep() ? &request.keep() : nullptr));
}

void AnchorAdoptedSession(ApiContext& context, const saved::Session& session) {
  const SessionId id{session.id()};
  std::optional<Fd> pidfd = FindProcess(session.pid(), session.process_mark());
  if (!pidfd) {
    context.broker.ClientExited(id);
    return;
  }
  const bool is_visible = !!*pidfd;
  auto anchor = std::make_unique<Anchor>(context, nullptr, std::move(*pidfd));
  anchor->WatchClient(id);
  if (!is_visible) {
    anchor->ExpireAfter(context.config.resume_grace);
  }
  context.broker.Observe(id, std::move(anchor));
  if (session.ended()) {
    context.broker.EndSession(id,
                              MakeError(v1::REASON_CANCELLED, "it had ended before the hand-over"));
  }
}

}  // namespace tensorlease::daemon
