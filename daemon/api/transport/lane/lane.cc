#include "api/transport/lane/lane.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <list>
#include <unordered_map>

#include "api/transport/lane/frame_reader.h"
#include "api/transport/outbox.h"
#include "broker/quota/account.h"

namespace tensorlease::daemon {
namespace {

// With this much unsent or announced, the client is behind: it is not read from, and its streams
// wait.
constexpr size_t kBacklogBytes = size_t{1} << 20;

// A frame, and the request in it if it has one.
struct Parsed {
  v1::Frame frame;
  uint64_t request_bytes = 0;
  std::optional<Result<Router::Request>> request;
};

Result<Parsed> ParseRequest(const Router& router, Result<v1::Frame> frame) {
  RETURN_IF_ERROR(frame);
  Parsed parsed = {.frame = std::move(*frame)};
  if (parsed.frame.has_request()) {
    parsed.request_bytes = parsed.frame.request().size();
    parsed.request = router.Parse(parsed.frame.method(), parsed.frame.request());
    parsed.frame.clear_request();
  }
  return parsed;
}

}  // namespace

class Lane::Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Lane& lane, Fd socket, const Peer& peer)
      : lane_(lane),
        socket_(std::move(socket)),
        peer_(peer),
        unsent_(lane.loop_),
        watch_(lane.loop_.WatchDescriptor(socket_.Get(),
                                          std::bind_front(&Connection::OnReady, this))) {}

  // Sends one frame, of which `rest` is the end.
  void Send(std::string_view start, EncodedResponse rest = {}) {
    if (broken_) {
      return;
    }
    const bool was_empty = unsent_.Size() == 0;
    unsent_.Append(start);
    unsent_.Append(std::move(rest));
    if (was_empty) {
      Flush();
    } else {
      Pace();
    }
  }

  // Runs the task later, when the client is not behind.
  void WhenCaughtUp(Task task);
  Charge Announce(uint64_t bytes) { return {announced_, bytes}; }
  void Forget(uint64_t call);
  void Seal();
  bool IsFlushed() const { return broken_ || (read_to_end_ && !paused_ && unsent_.Size() == 0); }
  void Close();

 private:
  void OnReady(Watch::Events ready);
  void Read();
  void HandleFrames();
  void ParseOnWorker(std::string bytes);
  void Handle(Result<Parsed> parsed);
  Result<> ActOn(Parsed& parsed);
  Result<> StartCall(Parsed& parsed);
  void Flush();
  void Pace();
  bool IsFull();
  bool IsBehind() const { return unsent_.Size() + announced_.Used() > kBacklogBytes; }

  Lane& lane_;
  Fd socket_;
  Peer peer_;
  Outbox unsent_;
  // Null once closed.
  std::unique_ptr<Watch> watch_;
  FrameReader frames_;
  Account announced_;
  // There may be frames that were read and not handled.
  bool paused_ = false;
  // A worker has a large frame, and the rest wait their turn.
  bool parsing_ = false;
  bool sealed_ = false;
  // Set while the connection holds all that it may, and is not read from.
  Timer full_timer_;
  // None of its calls has ended for a while, and they may be waiting for one that is yet unread.
  bool is_stuck_ = false;
  bool is_turning_away_ = false;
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
    std::string reply;
    Task taken;
  };

  v1::Frame NewFrame() const {
    v1::Frame frame;
    frame.set_call(number_);
    return frame;
  }

  void WriteResponse(EncodedResponse response) override {
    const std::string header = EncodeReplyHeader(number_, response.bytes.size());
    SendLast(header, std::move(response));
  }

  // A reply that waits for credit does not count as unread. The client may be waiting for another
  // call before it goes on with this one.
  void WritePart(EncodedResponse response, Task taken) override {
    held_.push_back({.reply = std::move(response.bytes), .taken = std::move(taken)});
    SendHeld();
  }

  // A stream ends by itself only after its last reply was taken, so nothing is held here.
  void WriteEnd() override {
    v1::Frame frame = NewFrame();
    frame.set_end(true);
    SendLast(EncodeFrame(frame));
  }

  void WriteError(const Error& error) override {
    v1::Frame frame = NewFrame();
    *frame.mutable_error() = error;
    SendLast(EncodeFrame(frame));
  }

  void SendHeld() {
    while (!held_.empty() && credit_ != 0) {
      if (credit_) {
        --*credit_;
      }
      const size_t size = held_.front().reply.size();
      connection_->Send(EncodeReplyHeader(number_, size),
                        {.bytes = std::move(held_.front().reply), .unread = {peer_.replies, size}});
      connection_->WhenCaughtUp(std::move(held_.front().taken));
      held_.pop_front();
    }
  }

  void SendLast(std::string_view start, EncodedResponse rest = {}) {
    held_.clear();
    announced_ = {};
    const std::shared_ptr<Connection> connection = std::move(connection_);
    connection->Send(start, std::move(rest));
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
  while (!IsBehind() && !parsing_ && !broken_ && !IsFull()) {
    if (std::optional<std::string> large = frames_.TakeLarge()) {
      ParseOnWorker(std::move(*large));
    } else if (std::optional<Result<v1::Frame>> frame = frames_.Next()) {
      Handle(ParseRequest(lane_.router_, std::move(*frame)));
    } else {
      return;
    }
  }
  paused_ = true;
  Pace();
}

void Lane::Connection::ParseOnWorker(std::string bytes) {
  parsing_ = true;
  auto parse = [&router = lane_.router_, bytes = std::move(bytes)]() mutable {
    // The bytes are freed on the worker too, and before the request is copied out of the frame.
    Result<v1::Frame> frame = ParseFrame(std::exchange(bytes, {}));
    return ParseRequest(router, std::move(frame));
  };
  lane_.loop_.Offload(std::move(parse), [self = shared_from_this()](Result<Parsed> parsed) {
    self->parsing_ = false;
    if (!self->broken_) {
      self->Handle(std::move(parsed));
      self->Pace();
    }
  });
}

void Lane::Connection::Handle(Result<Parsed> parsed) {
  if (Result<> handled = parsed ? ActOn(*parsed) : Forward(parsed); !handled) {
    v1::Frame complaint;
    *complaint.mutable_error() = std::move(handled.error());
    Send(EncodeFrame(complaint));
  }
}

Result<> Lane::Connection::ActOn(Parsed& parsed) {
  const v1::Frame& frame = parsed.frame;
  if (frame.call() == 0) {
    return Fail(v1::REASON_INVALID_REQUEST, "a frame needs a call number other than 0");
  }
  if (parsed.request) {
    return StartCall(parsed);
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

Result<> Lane::Connection::StartCall(Parsed& parsed) {
  const v1::Frame& frame = parsed.frame;
  const auto call = std::make_shared<LaneCall>(lane_.loop_, peer_, shared_from_this(), frame);
  if (!calls_.emplace(frame.call(), call).second) {
    return Fail(v1::REASON_INVALID_REQUEST, "call {} is still open", frame.call());
  }
  is_turning_away_ = true;
  const bool is_admitted = Router::Admit(*call, parsed.request_bytes);
  is_turning_away_ = false;
  if (is_admitted) {
    Router::Run(call, std::move(*parsed.request));
  }
  return {};
}

void Lane::Connection::Flush() {
  // A frame's start and its large reply go out in one turn.
  ssize_t size = 0;
  for (int pieces = 0; pieces < 2 && unsent_.Size() > 0 && size >= 0; ++pieces) {
    const std::string_view bytes = unsent_.Front();
    size = send(socket_.Get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    unsent_.Drop(std::max<ssize_t>(size, 0));
  }
  if (size < 0 && errno != EAGAIN && errno != EINTR) {
    // Closing abandons calls, which must not happen in the middle of answering one.
    broken_ = true;
    lane_.loop_.Soon([self = shared_from_this()] { self->Close(); });
    return;
  }
  Pace();
}

// Stops taking requests from a client that is behind, and goes on when it has caught up.
void Lane::Connection::Pace() {
  if (broken_) {
    return;
  }
  const bool must_wait = IsBehind() || parsing_ || IsFull();
  watch_->Await({.readable = !must_wait && !read_to_end_, .writable = unsent_.Size() > 0});
  if (must_wait) {
    return;
  }
  if (std::exchange(paused_, false)) {
    lane_.loop_.Soon([self = shared_from_this()] { self->HandleFrames(); });
  }
  for (Task& task : std::exchange(awaiting_catch_up_, {})) {
    lane_.loop_.Soon(std::move(task));
  }
}

// A full connection is slowed. Only one that is stuck is read on, and its further calls refused.
bool Lane::Connection::IsFull() {
  constexpr Duration kLongestWait = std::chrono::seconds(5);
  if (peer_.held_bytes->Used() <= kMaxConnectionBytes || is_stuck_ || sealed_) {
    return false;
  }
  if (full_timer_ == nullptr) {
    full_timer_ = lane_.loop_.After(kLongestWait, [this] {
      is_stuck_ = true;
      Pace();
    });
  }
  return true;
}

void Lane::Connection::Forget(uint64_t call) {
  calls_.erase(call);
  if (full_timer_ != nullptr && !is_turning_away_) {
    full_timer_.reset();
    is_stuck_ = false;
    // The call gives back what it holds only once it is gone.
    lane_.loop_.Soon([self = shared_from_this()] { self->Pace(); });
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
  Pace();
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
