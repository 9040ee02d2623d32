#include "api/transport/call.h"

#include "base/text.h"
#include "broker/model.h"

namespace tensorlease::daemon {

void Call::HoldOnly(uint64_t bytes) {
  if (std::exchange(held_, Charge(from_->held, bytes)).Amount() > bytes) {
    from_->NoteFreed();
  }
}

bool Call::End() {
  // Clear the hook first, so that a call that the broker fails cannot call back into the broker.
  expiry_.reset();
  on_abandoned_ = nullptr;
  return !std::exchange(over_, true);
}

void Call::EncodeOnWorker(std::unique_ptr<Message> response, Outgoing encoded, bool is_last) {
  auto serialise = [response = std::move(response), bytes = std::move(encoded.bytes)]() mutable {
    // The message is freed on the worker too.
    std::exchange(response, nullptr)->AppendToString(&bytes);
    return std::move(bytes);
  };
  auto finish = [this, alive = shared_from_this(), &place = later_writes_.emplace_back(),
                 encoded = std::move(encoded), is_last](std::string bytes) mutable {
    encoded.bytes = std::move(bytes);
    place = [this, encoded = std::move(encoded), is_last]() mutable {
      Write(std::move(encoded), is_last);
    };
    while (!later_writes_.empty() && later_writes_.front() != nullptr) {
      later_writes_.front()();
      later_writes_.pop_front();
    }
  };
  from_->loop.Offload(std::move(serialise), std::move(finish));
}

void Call::EndStream() {
  if (End()) {
    InOrder([this] { WriteEnd(nullptr); });
  }
}

void Call::Fail(Error error) {
  // gRPC clients drop trailers above 8 KiB. The lane uses the same limits, so that errors match.
  constexpr size_t kMostMessageBytes = 1024;
  constexpr size_t kMostUpstreamBytes = 2048;
  if (End()) {
    error.set_message(Abridged(error.message(), kMostMessageBytes));
    error.set_upstream_message(Abridged(error.upstream_message(), kMostUpstreamBytes));
    InOrder([this, error = std::move(error)] { WriteEnd(&error); });
  }
}

void Call::TurnAway(Error error) {
  Fail(Settled(std::move(error)));
}

void Call::ExpireAfter(uint64_t timeout_us) {
  const Duration timeout = DurationFromMicros(timeout_us);
  if (timeout_us == 0 || over_ || (expiry_ != nullptr && timeout >= timeout_)) {
    return;
  }
  timeout_ = timeout;
  expiry_ = from_->loop.After(
      timeout, [self = shared_from_this()] { self->Abandon(Abandonment::kTimedOut); });
}

void Call::OnAbandoned(Function<void(Abandonment, const Error&)> hook) {
  if (!over_) {
    on_abandoned_ = std::move(hook);
  }
}

void Call::Abandon(Abandonment how) {
  Error cause;
  if (how == Abandonment::kTimedOut) {
    cause = MakeError(v1::REASON_TIMEOUT, "the timeout of {} passed", FormatTimeout(timeout_));
  } else {
    cause = MakeError(v1::REASON_CANCELLED, how == Abandonment::kCancelled
                                                ? "the client cancelled the call"
                                                : "the client's connection closed");
  }
  Abandon(how, std::move(cause));
}

void Call::Abandon(Abandonment how, Error cause) {
  const CallPtr self = shared_from_this();
  if (auto hook = std::exchange(on_abandoned_, nullptr)) {
    hook(how, cause);
  }
  Fail(std::move(cause));
}

Result<> CheckAdministrator(const Call& call, const char* action) {
  if (call.Who().administrator) {
    return {};
  }
  return Fail(v1::REASON_PERMISSION_DENIED,
              "uid {} may not {}: that is for root, the daemon's user, and the group named as "
              "admin_group in its configuration",
              call.Who().uid, action);
}

}  // namespace tensorlease::daemon
