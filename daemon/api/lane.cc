#include "api/lane.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <list>
#include <unordered_map>

#include "api/frame_reader.h"
#include "broker/account.h"

namespace tensorlease::daemon {
namespace {

constexpr size_t kReadBytes = size_t{256} << 10;
// With this much unsent or announced, the client is behind: it is not read from, and its streams
// wait.
constexpr size_t kBacklogBytes = size_t{1} << 20;

}  // namespace

class Lane::Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Lane& lane, Fd socket, const Peer& peer)
      : lane_(lane),
        socket_(std::move(socket)),
        peer_(peer),
        watch_(lane.loop_.WatchDescriptor(socket_.Get(),
                                          std::bind_front(&Connection::OnReady, this))) {}

  void Send(const v1::Frame& frame);
  // Runs the task later, when the client is not behind.
  void WhenCaughtUp(Task task);
  Charge Announce(uint64_t bytes) { return {announced_, bytes}; }
  void Forget(uint64_t call) { calls_.erase(call); }
  void Seal();
  bool IsFlushed() const { return broken_ || (read_to_end_ && !paused_ && unsent_.empty()); }
  void Close();

 private:
  void OnReady(Watch::Events ready);
  void Read();
  void HandleFrames();
  Result<> Handle(const v1::Frame& frame);
  Result<> StartCall(const v1::Frame& frame);
  void Flush();
  void Pace();
  bool IsBehind() const { return unsent_.size() - sent_ + announced_.Used() > kBacklogBytes; }

  Lane& lane_;
  Fd socket_;
  Peer peer_;
  // Null once closed.
  std::unique_ptr<Watch> watch_;
  FrameReader frames_;
  std::string unsent_;
  size_t sent_ = 0;
  Account announced_;
  // There may be frames that were read and not handled.
  bool paused_ = false;
  bool sealed_ = false;
  bool read_to_end_ = false;
  bool broken_ = false;
  std::unordered_map<uint64_t, std::shared_ptr<LaneCall>> calls_;
  std::vector<Task> awaiting_catch_up_;
};

class Lane::LaneCall final : public Call {
 public:
  LaneCall(Scheduler& scheduler, const Peer& peer, std::shared_ptr<Connection> connection,
           const v1::Frame& request)
      : Call(scheduler, peer), connection_(std::move(connection)), number_(request.call()) {
    if (request.window() > 0) {
      credit_ = request.window();
    }
  }

  void AddCredit(uint32_t credit) {
    if (credit_) {
      *credit_ += credit;
      SendHeld();
    }
  }

  void AnnounceResponse(uint64_t bytes) override { announced_ = connection_->Announce(bytes); }

 private:
  struct Held {
    v1::Frame frame;
    Task taken;
  };

  v1::Frame NewFrame() const {
    v1::Frame frame;
    frame.set_call(number_);
    return frame;
  }

  v1::Frame ReplyFrame(const Message& response) const {
    v1::Frame frame = NewFrame();
    response.SerializeToString(frame.mutable_reply());
    return frame;
  }

  void WriteResponse(const Message& response) override { SendLast(ReplyFrame(response)); }

  void WritePart(const Message& response, Task taken) override {
    held_.push_back({.frame = ReplyFrame(response), .taken = std::move(taken)});
    SendHeld();
  }

  // A stream ends by itself only after its last reply was taken, so nothing is held here.
  void WriteEnd() override {
    v1::Frame frame = NewFrame();
    frame.set_end(true);
    SendLast(frame);
  }

  void WriteError(const Error& error) override {
    v1::Frame frame = NewFrame();
    *frame.mutable_error() = error;
    SendLast(frame);
  }

  void SendHeld() {
    while (!held_.empty() && credit_ != 0) {
      if (credit_) {
        --*credit_;
      }
      connection_->Send(held_.front().frame);
      connection_->WhenCaughtUp(std::move(held_.front().taken));
      held_.pop_front();
    }
  }

  void SendLast(const v1::Frame& frame) {
    held_.clear();
    announced_ = {};
    const std::shared_ptr<Connection> connection = std::move(connection_);
    connection->Send(frame);
    connection->Forget(number_);
  }

  // Null once the call is over.
  std::shared_ptr<Connection> connection_;
  uint64_t number_;
  // Unset, there is no limit.
  std::optional<uint64_t> credit_;
  std::list<Held> held_;
  Charge announced_;
};

void Lane::Connection::OnReady(Watch::Events ready) {
  const std::shared_ptr<Connection> self = shared_from_this();
  if (ready.writable) {
    Flush();
  }
  if (ready.readable && !broken_) {
    Read();
  }
}

void Lane::Connection::Read() {
  std::vector<char>& buffer = lane_.read_buffer_;
  const ssize_t size = recv(socket_.Get(), buffer.data(), buffer.size(), 0);
  if (size > 0) {
    frames_.Append({buffer.data(), static_cast<size_t>(size)});
    HandleFrames();
  } else if (size == 0 && sealed_) {
    read_to_end_ = true;
    Pace();
  } else if (size == 0 || (errno != EAGAIN && errno != EINTR)) {
    Close();
  }
}

void Lane::Connection::HandleFrames() {
  while (!IsBehind() && !broken_) {
    const std::optional<Result<v1::Frame>> frame = frames_.Next();
    if (!frame) {
      return;
    }
    if (Result<> handled = frame->and_then(std::bind_front(&Connection::Handle, this)); !handled) {
      v1::Frame complaint;
      *complaint.mutable_error() = std::move(handled.error());
      Send(complaint);
    }
  }
  paused_ = true;
  Pace();
}

Result<> Lane::Connection::Handle(const v1::Frame& frame) {
  if (frame.call() == 0) {
    return Fail(v1::REASON_INVALID_REQUEST, "a frame needs a call number other than 0");
  }
  if (frame.has_request()) {
    return StartCall(frame);
  }
  if (!frame.has_cancel() && !frame.has_credit()) {
    return Fail(v1::REASON_INVALID_REQUEST,
                "the frame for call {} has no request, cancel or credit", frame.call());
  }
  const auto open = calls_.find(frame.call());
  if (open != calls_.end() && frame.has_credit()) {
    open->second->AddCredit(frame.credit());
  } else if (open != calls_.end() && frame.cancel()) {
    open->second->Abandon(Abandonment::kCancelled);
  }
  return {};
}

Result<> Lane::Connection::StartCall(const v1::Frame& frame) {
  const auto call = std::make_shared<LaneCall>(lane_.loop_, peer_, shared_from_this(), frame);
  if (!calls_.emplace(frame.call(), call).second) {
    return Fail(v1::REASON_INVALID_REQUEST, "call {} is still open", frame.call());
  }
  if (calls_.size() > kMaxOpenCalls) {
    call->TurnAway(MakeError(v1::REASON_LIMIT_EXCEEDED,
                             fmt::format("a connection has at most {} calls open", kMaxOpenCalls)));
  } else {
    lane_.router_.Dispatch(frame.method(), call, frame.request());
  }
  return {};
}

void Lane::Connection::Send(const v1::Frame& frame) {
  if (broken_) {
    return;
  }
  const bool was_empty = unsent_.empty();
  AppendFrame(frame, unsent_);
  if (was_empty) {
    Flush();
  } else {
    Pace();
  }
}

void Lane::Connection::Flush() {
  const ssize_t size =
      send(socket_.Get(), unsent_.data() + sent_, unsent_.size() - sent_, MSG_NOSIGNAL);
  if (size < 0 && errno != EAGAIN && errno != EINTR) {
    // Closing abandons calls, which must not happen in the middle of answering one.
    broken_ = true;
    lane_.loop_.Soon([self = shared_from_this()] { self->Close(); });
    return;
  }
  sent_ += std::max<ssize_t>(size, 0);
  if (sent_ >= unsent_.size() - sent_) {
    unsent_.erase(0, std::exchange(sent_, 0));
    if (unsent_.empty() && unsent_.capacity() > kReadBytes) {
      unsent_.shrink_to_fit();
    }
  }
  Pace();
}

// Stops taking requests from a client that is behind, and goes on when it has caught up.
void Lane::Connection::Pace() {
  if (broken_) {
    return;
  }
  watch_->Await({.readable = !IsBehind() && !read_to_end_, .writable = !unsent_.empty()});
  if (IsBehind()) {
    return;
  }
  if (std::exchange(paused_, false)) {
    lane_.loop_.Soon([self = shared_from_this()] { self->HandleFrames(); });
  }
  for (Task& task : std::exchange(awaiting_catch_up_, {})) {
    lane_.loop_.Soon(std::move(task));
  }
}

void Lane::Connection::WhenCaughtUp(Task task) {
  if (IsBehind()) {
    awaiting_catch_up_.push_back(std::move(task));
  } else {
    lane_.loop_.Soon(std::move(task));
  }
}

void Lane::Connection::Seal() {
  sealed_ = true;
  shutdown(socket_.Get(), SHUT_RD);
}

void Lane::Connection::Close() {
  const std::shared_ptr<Connection> self = shared_from_this();
  broken_ = true;
  watch_.reset();
  if (sealed_) {
    // Abandoning its calls would end the sessions that the next daemon is to adopt.
    return;
  }
  socket_ = {};
  for (const auto& [number, call] : std::exchange(calls_, {})) {
    call->Abandon(Abandonment::kDisconnected);
  }
  lane_.connections_.erase(this);
}

Lane::Lane(Loop& loop, const Router& router)
    : loop_(loop), router_(router), read_buffer_(kReadBytes) {}

Lane::~Lane() = default;

void Lane::Adopt(Fd socket, const Peer& peer) {
  const auto connection = std::make_shared<Connection>(*this, std::move(socket), peer);
  connections_.emplace(connection.get(), connection);
}

void Lane::Seal() {
  for (const auto& [key, connection] : connections_) {
    connection->Seal();
  }
}

bool Lane::IsFlushed() const {
  return std::ranges::all_of(connections_,
                             [](const auto& entry) { return entry.second->IsFlushed(); });
}

void Lane::Close() {
  while (!connections_.empty()) {
    connections_.begin()->first->Close();
  }
}

}  // namespace tensorlease::daemon
