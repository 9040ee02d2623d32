#include "api/transport/grpc/connection.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <functional>

namespace tensorlease::daemon {

GrpcConnection::GrpcConnection(Context& context, Fd socket, Peer peer)
    : context_(context),
      socket_(std::move(socket)),
      peer_(std::move(peer)),
      watch_(context.loop.WatchDescriptor(socket_.Get(),
                                          std::bind_front(&GrpcConnection::OnReady, this))) {}

void GrpcConnection::OnReady(Watch::Events ready) {
  const std::shared_ptr<GrpcConnection> self = shared_from_this();
  if (ready.readable && !broken_) {
    Read();
  }
  Proceed();
}

void GrpcConnection::Read() {
  std::vector<char>& buffer = context_.read_buffer;
  const ssize_t size = recv(socket_.Get(), buffer.data(), buffer.size(), 0);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) {
    return;
  }
  if (size <= 0 || !session_.Receive({buffer.data(), static_cast<size_t>(size)})) {
    Close();
  }
}

void GrpcConnection::Proceed() {
  proceeding_ = true;
  for (AdmitWaiting(); !broken_ && !stirred_.empty(); AdmitWaiting()) {
    for (const std::shared_ptr<GrpcCall>& call : std::exchange(stirred_, {})) {
      call->Advance(context_.serve);
    }
  }
  proceeding_ = false;
  Flush();
}

void GrpcConnection::ProceedSoon() {
  if (!std::exchange(proceeding_, true)) {
    context_.loop.Soon([self = shared_from_this()] { self->Proceed(); });
  }
}

void GrpcConnection::Allow(StreamId stream, size_t bytes) {
  session_.Allow(stream, bytes);
  ProceedSoon();
}

void GrpcConnection::AskForRoom(StreamId stream, uint64_t bytes) {
  awaiting_room_[stream] = bytes;
  ProceedSoon();
}

bool GrpcConnection::MayAdmitNext() const {
  return !awaiting_room_.empty() &&
         (arriving_.Used() == 0 ||
          arriving_.Used() + awaiting_room_.begin()->second <= kMaxRequestBytes);
}

void GrpcConnection::AdmitWaiting() {
  while (MayAdmitNext()) {
    const auto waiter = awaiting_room_.extract(awaiting_room_.begin());
    if (const std::shared_ptr<GrpcCall>& call = calls_.at(waiter.key()); !call->IsOver()) {
      call->Admit(Charge(arriving_, waiter.mapped()));
      stirred_.push_back(call);
    }
  }
}

void GrpcConnection::Flush() {
  if (broken_) {
    return;
  }
  if (!session_.Produce(unsent_, kReadBytes)) {
    CloseSoon();
    return;
  }
  const bool has_more = unsent_.size() >= kReadBytes;
  const ssize_t sent =
      unsent_.empty() ? 0 : send(socket_.Get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  const bool failed = sent < 0 && errno != EAGAIN && errno != EINTR;
  unsent_.erase(0, std::max<ssize_t>(sent, 0));
  if (failed || (session_.IsFinished() && unsent_.empty())) {
    CloseSoon();
    return;
  }
  const bool is_writing = has_more || !unsent_.empty();
  if (!is_writing && unsent_.capacity() > kMostKeptBytes) {
    unsent_.shrink_to_fit();
  }
  watch_->Await({.readable = !is_writing || !session_.IsClogged(), .writable = is_writing});
  if (!stirred_.empty() || MayAdmitNext()) {
    ProceedSoon();
  }
}

bool GrpcConnection::IsFlushed() const {
  const auto has_output = [](const auto& entry) { return entry.second->HasOutput(); };
  return broken_ || (unsent_.empty() && std::ranges::none_of(calls_, has_output));
}

void GrpcConnection::SayGoodbye() {
  session_.GoAway();
  Flush();
}

// Closing abandons calls, which must not happen in the middle of answering one.
void GrpcConnection::CloseSoon() {
  broken_ = true;
  context_.loop.Soon([self = shared_from_this()] { self->Close(); });
}

void GrpcConnection::Close() {
  if (watch_ == nullptr) {
    return;
  }
  const std::shared_ptr<GrpcConnection> self = shared_from_this();
  broken_ = true;
  watch_.reset();
  // A session may be watching a copy of the descriptor for this.
  shutdown(socket_.Get(), SHUT_RDWR);
  socket_ = {};
  awaiting_room_.clear();
  std::vector<std::shared_ptr<GrpcCall>> open = std::exchange(stirred_, {});
  for (auto& [stream, call] : std::exchange(calls_, {})) {
    call->NoteClosed();
    open.push_back(std::move(call));
  }
  for (const std::shared_ptr<GrpcCall>& call : open) {
    call->Abandon(Abandonment::kDisconnected);
  }
  context_.on_closed(this);
}

GrpcCall* GrpcConnection::Find(StreamId stream) const {
  const auto call = calls_.find(stream);
  return call == calls_.end() ? nullptr : call->second.get();
}

void GrpcConnection::OnOpened(StreamId stream) {
  calls_.emplace(stream, std::make_shared<GrpcCall>(context_.loop, peer_, *this, stream));
}

void GrpcConnection::OnHeader(StreamId stream, std::string_view name, std::string_view value) {
  if (GrpcCall* call = Find(stream)) {
    call->NoteHeader(name, value);
  }
}

void GrpcConnection::OnData(StreamId stream, std::string_view bytes) {
  if (GrpcCall* call = Find(stream); call != nullptr && !call->IsOver()) {
    call->NoteData(bytes);
  }
}

void GrpcConnection::OnFrameEnd(StreamId stream, bool is_last) {
  const auto call = calls_.find(stream);
  if (call == calls_.end()) {
    return;
  }
  if (is_last) {
    call->second->NoteEndOfInput();
  }
  if (stirred_.empty() || stirred_.back() != call->second) {
    stirred_.push_back(call->second);
  }
}

void GrpcConnection::OnClosed(StreamId stream) {
  const auto closed = calls_.extract(stream);
  if (closed.empty()) {
    return;
  }
  awaiting_room_.erase(stream);
  closed.mapped()->NoteClosed();
  if (!closed.mapped()->IsOver()) {
    stirred_.push_back(closed.mapped());
  }
}

Http2Session::Output GrpcConnection::Fill(StreamId stream, std::span<char> room) {
  GrpcCall* call = Find(stream);
  return call != nullptr ? call->Fill(room) : Http2Session::Output();
}

}  // namespace tensorlease::daemon
