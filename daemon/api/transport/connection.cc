#include "api/transport/connection.h"

#include <sys/socket.h>

#include <algorithm>

namespace tensorlease::daemon {

PeerConnection::PeerConnection(Connections& owner, Fd socket, Peer peer)
    : loop_(owner.loop_), socket_(std::move(socket)), peer_(std::move(peer)), owner_(owner) {
  watch_ = loop_.WatchDescriptor(socket_.Get(), [this](Watch::Events ready) {
    const std::shared_ptr<PeerConnection> self = shared_from_this();
    if (ready.readable) {
      Take(ReceiveSome(socket_));
    }
    Proceed();
  });
}

void PeerConnection::Proceed() {
  if (watch_ != nullptr) {
    Advance();
    Flush();
  }
}

void PeerConnection::ProceedSoon() {
  if (!std::exchange(proceeds_soon_, true)) {
    loop_.Soon([self = shared_from_this()] {
      self->proceeds_soon_ = false;
      self->Proceed();
    });
  }
}

void PeerConnection::CloseSoon() {
  watch_.reset();
  loop_.Soon([self = shared_from_this()] { self->Close(); });
}

void PeerConnection::Close() {
  const std::shared_ptr<PeerConnection> self = shared_from_this();
  watch_.reset();
  if (owner_.open_.erase(self) > 0) {
    peer_.held_bytes->WakeWith([] {});
    // A session may hold a copy of the descriptor, so closing ours would not end the connection.
    shutdown(socket_.Get(), SHUT_RDWR);
    socket_ = {};
    AbandonCalls();
  }
}

void Connections::Add(const std::shared_ptr<PeerConnection>& connection) {
  open_.insert(connection);
  connection->peer_.held_bytes->WakeWith([woken = connection.get()] { woken->ProceedSoon(); });
  connection->Proceed();
}

bool Connections::HaveCalls() const {
  return std::ranges::any_of(open_, &PeerConnection::HasCalls);
}

bool Connections::AreFlushed() const {
  return std::ranges::all_of(open_, [](const auto& connection) {
    return connection->watch_ == nullptr || connection->IsFlushed();
  });
}

void Connections::Seal() {
  std::ranges::for_each(open_, &PeerConnection::Seal);
}

void Connections::Close() {
  for (const std::shared_ptr<PeerConnection>& connection : std::set(open_)) {
    connection->SayGoodbye();
    connection->Close();
  }
}

}  // namespace tensorlease::daemon
