#include "api/transport/connection.h"

#include "base/text.h"

namespace tensorlease::daemon {

PeerConnection::PeerConnection(Loop& event_loop, Fd accepted, const Caller& peer)
    : loop(event_loop), socket(std::move(accepted)), caller(peer) {
  watch_ = loop.WatchDescriptor(socket.Get(), [this](Watch::Events ready) {
    const std::shared_ptr<PeerConnection> self = shared_from_this();
    if (ready.readable) {
      Take(ReceiveSome(socket));
    }
    Proceed();
  });
}

void PeerConnection::Proceed() {
  if (IsOpen()) {
    Advance();
    Flush();
  }
}

void PeerConnection::ProceedSoon() {
  if (IsOpen() && !std::exchange(proceeds_soon_, true)) {
    loop.Soon([self = shared_from_this()] {
      self->proceeds_soon_ = false;
      self->Proceed();
    });
  }
}

void PeerConnection::CloseSoon() {
  watch_.reset();
  loop.Soon([self = shared_from_this()] { self->Close(); });
}

void PeerConnection::Close() {
  watch_.reset();
  socket = {};
  AbandonCalls();
  for (Task& task : std::exchange(on_closed, {})) {
    task();
  }
}

bool PeerConnection::MustWait(uint64_t most_held_bytes) {
  constexpr Duration kLongestWait = std::chrono::seconds(5);
  if (held.Used() <= most_held_bytes || is_stuck_) {
    return false;
  }
  if (stuck_timer_ == nullptr) {
    stuck_timer_ = loop.After(kLongestWait, [this] {
      is_stuck_ = true;
      ProceedSoon();
    });
  }
  return true;
}

Result<> PeerConnection::CheckRoom(uint64_t most_held_bytes) const {
  if (held.Used() > most_held_bytes) {
    return Fail(v1::REASON_LIMIT_EXCEEDED,
                "the daemon holds over {} for this connection: read its responses, and send fewer "
                "calls at once",
                FormatBytes(most_held_bytes));
  }
  return {};
}

void PeerConnection::NoteFreed() {
  if (std::exchange(stuck_timer_, nullptr) != nullptr) {
    is_stuck_ = false;
    ProceedSoon();
  }
}

}  // namespace tensorlease::daemon
