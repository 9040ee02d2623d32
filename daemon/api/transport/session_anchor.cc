#include "api/transport/session_anchor.h"

#include <poll.h>

#include "api/transport/process.h"
#include "base/random.h"

namespace tensorlease::daemon {
namespace {

// Owned by its session, which may outlive the call.
class Anchor final : public SessionObserver {
 public:
  // `call` is null for a session that has no stream, and `pidfd` may be empty. With
  // `watched_socket`, `pidfd` is a HangUpWatch's signal, and the end of the connection counts as
  // the process's exit.
  Anchor(Loop& loop, Broker& broker, CallPtr call, Fd pidfd, Fd watched_socket = {})
      : loop_(loop),
        broker_(broker),
        call_(std::move(call)),
        watched_socket_(std::move(watched_socket)),
        pidfd_(std::move(pidfd)) {}

  // Opens or resumes a session that this anchor then belongs to.
  static Result<> Open(std::unique_ptr<Anchor> owned, Broker::Opening& opening) {
    opening.resuming = !opening.token.empty();
    if (!opening.resuming) {
      opening.token = fmt::format("{:016x}{:016x}", RandomNumber(), RandomNumber());
    }
    opening.process_mark = MarkOfProcess(opening.caller.pid);
    opening.unit = UnitOf(opening.caller.pid);
    Anchor& anchor = *owned;
    return anchor.broker_.OpenSession(opening, std::move(owned)).map([&](SessionId id) {
      if (anchor.call_ != nullptr) {
        anchor.WatchCall(id);
      }
      anchor.WatchProcess(id);
    });
  }

  void WatchProcess(SessionId id) {
    if (pidfd_) {
      watch_ = loop_.WatchDescriptor(pidfd_.Get(), [this, id](Watch::Events) {
        watch_.reset();
        broker_.ClientExited(id, watched_socket_ ? ClientExit::kPresumed : ClientExit::kSeen);
      });
    }
  }

  void WatchCall(SessionId id) {
    id_ = id;
    call_->OnAbandoned([this, &broker = broker_, id, sees_process = !!pidfd_](Abandonment how,
                                                                              const Error& cause) {
      // This may destroy the anchor.
      broker.EndSession(id, cause, DepartureOf(how));
      // If we cannot watch the process, treat the end of its stream as its exit.
      if (!sees_process) {
        broker.ClientExited(id, ClientExit::kPresumed);
      }
    });
  }

  void ExpireAfter(SessionId id, Duration grace) {
    watch_ = loop_.After(grace, [&broker = broker_, id] {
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
  Departure DepartureOf(Abandonment how) const {
    if (how != Abandonment::kDisconnected) {
      return how == Abandonment::kCancelled ? Departure::kClosed : Departure::kUnknown;
    }
    // The pidfd is asked second, since an exiting process may vanish from /proc at any moment.
    const uint32_t pid = call_->Who().pid;
    pollfd exited = {.fd = pidfd_.Get(), .events = POLLIN};
    if (IsExiting(pid) || poll(&exited, 1, 0) > 0) {
      return Departure::kExited;
    }
    return pid != 0 ? Departure::kClosed : Departure::kUnknown;
  }

  Loop& loop_;
  Broker& broker_;
  SessionId id_{};
  CallPtr call_;
  Fd watched_socket_;
  Fd pidfd_;
  std::unique_ptr<Subscription> watch_;
  std::shared_ptr<bool> trim_unread_ = std::make_shared<bool>(false);
};

// Empty if the kernel cannot name the process.
std::string KeyOfProcess(uint32_t pid, const Fd& pidfd) {
  if (!pidfd) {
    return {};
  }
  return pid == 0 ? MarkOfPidfd(pidfd) : fmt::format("{} pid {}", MarkOfProcess(pid), pid);
}

// `adopted` is the last daemon's session for the process, or null.
Result<const Session*> OpenForProcess(Loop& loop, Broker& broker, const Peer& peer,
                                      const std::string& key, Fd pidfd, const Session* adopted) {
  Result<HangUpWatch> watch =
      key.empty() ? WatchForHangUp(peer) : HangUpWatch{.signal = std::move(pidfd)};
  RETURN_IF_ERROR(watch);
  auto owned = std::make_unique<Anchor>(loop, broker, nullptr, std::move(watch->signal),
                                        std::move(watch->socket));
  Broker::Opening opening = {.caller = peer.caller,
                             .name = CommandOf(peer.caller.pid),
                             .token = adopted != nullptr ? adopted->token : "",
                             .process_key = key.empty() ? "a connection" : key};
  RETURN_IF_ERROR(Anchor::Open(std::move(owned), opening));
  return broker.FindSession(opening.token);
}

}  // namespace

Result<const Session*> SessionOfProcess(Loop& loop, Broker& broker, const Peer& peer) {
  if (const Session* known = broker.FindSession(*peer.process_session)) {
    return known;
  }
  Result<Fd> pidfd = OpenPidfd(peer);
  RETURN_IF_ERROR(pidfd);
  const std::string key = KeyOfProcess(peer.caller.pid, *pidfd);
  const Session* found = key.empty() ? nullptr : broker.FindSessionOf(peer.caller, key);
  Result<const Session*> session =
      found != nullptr && !found->awaiting_resume
          ? found
          : OpenForProcess(loop, broker, peer, key, std::move(*pidfd), found);
  if (session) {
    *peer.process_session = (*session)->token;
  }
  return session;
}

Result<> AnchorSession(Loop& loop, Broker& broker, const CallPtr& call,
                       const v1::OpenSessionRequest& request) {
  Result<Fd> pidfd = OpenPidfd(call->From());
  RETURN_IF_ERROR(pidfd);
  Broker::Opening opening = {.caller = call->Who(),
                             .name = request.name(),
                             .token = request.resume(),
                             .keep = request.has_keep() ? &request.keep() : nullptr};
  return Anchor::Open(std::make_unique<Anchor>(loop, broker, call, std::move(*pidfd)), opening);
}

void AnchorAdoptedSession(Loop& loop, Broker& broker, const saved::Session& session,
                          Duration grace) {
  const SessionId id{session.id()};
  FoundProcess process = FindProcess(session.pid(), session.process_mark());
  if (process.has_exited) {
    broker.ClientExited(id);
    return;
  }
  const bool seen = !!process.pidfd;
  auto anchor = std::make_unique<Anchor>(loop, broker, nullptr, std::move(process.pidfd));
  if (seen) {
    anchor->WatchProcess(id);
  } else {
    anchor->ExpireAfter(id, grace);
  }
  broker.Observe(id, std::move(anchor));
  if (session.ended()) {
    broker.EndSession(id, MakeError(v1::REASON_CANCELLED, "it had ended before the hand-over"));
  }
}

}  // namespace tensorlease::daemon
