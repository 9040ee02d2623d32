#include "api/transport/lane/lane.h"

#include <sys/socket.h>

#include <list>
#include <unordered_map>

#include "api/transport/lane/frame_reader.h"
#include "api/transport/outbox.h"
#include "broker/quota/account.h"

namespace tensorlease::daemon {
namespace {

// With this many bytes unsent or announced, the client is behind. We stop reading from it, and its
// streams wait.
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

class LaneCall;

class LaneConnection final : public PeerConnection {
 public:
  LaneConnection(Connections& owner, Fd socket, const Peer& peer, const Router& router)
      : PeerConnection(owner, std::move(socket), peer), router_(router), unsent_(loop_) {}

  // Sends one frame, which consists of `start` followed by `rest`.
  void Send(std::string_view start, EncodedResponse rest = {});
  // Runs the task later, when the client is not behind.
  void WhenCaughtUp(Task task);
  Charge Announce(uint64_t bytes) { return {announced_, bytes}; }
  void Forget(uint64_t call) { calls_.erase(call); }

 private:
  void Take(std::optional<std::string_view> bytes) override;
  void Advance() override;
  void Flush() override;
  void AbandonCalls() override;
  bool HasCalls() const override { return !calls_.empty(); }
  bool IsFlushed() const override;
  void Seal() override;
  void Close() override;

  void ParseOnWorker(std::string bytes);
  void Handle(Result<Parsed> parsed);
  Result<> ActOn(Parsed& parsed);
  Result<> StartCall(Parsed& parsed);
  void Pace();
  bool MustWait();
  bool IsBehind() const { return unsent_.Size() + announced_.Used() > kBacklogBytes; }
  auto Self() { return std::static_pointer_cast<LaneConnection>(shared_from_this()); }

  const Router& router_;
  Outbox unsent_;
  FrameReader frames_;
  Account announced_;
  // There may be frames that were read and not handled.
  bool paused_ = false;
  // A worker is parsing a large frame, and later frames wait for it.
  bool parsing_ = false;
  bool sealed_ = false;
  bool read_to_end_ = false;
  std::unordered_map<uint64_t, std::shared_ptr<LaneCall>> calls_;
  std::vector<Task> awaiting_catch_up_;
};

class LaneCall final : public Call {
 public:
  LaneCall(Scheduler& scheduler, const Peer& peer, std::shared_ptr<LaneConnection> connection,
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

  // A reply that waits for credit does not count as unread, because the client may need another
  // call's reply before it reads this one.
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
    const std::shared_ptr<LaneConnection> connection = std::move(connection_);
    connection->Send(start, std::move(rest));
    connection->Forget(number_);
  }

  // Null once the call is over.
  std::shared_ptr<LaneConnection> connection_;
  uint64_t number_;
  // How many more replies the client accepts. Unset means no limit.
  std::optional<uint64_t> credit_;
  std::list<Held> held_;
  Charge announced_;
};

void LaneConnection::Take(std::optional<std::string_view> bytes) {
  if (bytes) {
    frames_.Append(*bytes);
  } else if (sealed_) {
    read_to_end_ = true;
  } else {
    Close();
  }
}

void LaneConnection::Advance() {
  paused_ = false;
  while (watch_ != nullptr && !MustWait()) {
    if (std::optional<std::string> large = frames_.TakeLarge()) {
      ParseOnWorker(std::move(*large));
    } else if (std::optional<Result<v1::Frame>> frame = frames_.Next()) {
      Handle(ParseRequest(router_, std::move(*frame)));
    } else {
      return;
    }
  }
  paused_ = true;
}

void LaneConnection::ParseOnWorker(std::string bytes) {
  parsing_ = true;
  auto parse = [&router = router_, bytes = std::move(bytes)]() mutable {
    // The bytes are freed on the worker too, and before the request is copied out of the frame.
    Result<v1::Frame> frame = ParseFrame(std::exchange(bytes, {}));
    return ParseRequest(router, std::move(frame));
  };
  loop_.Offload(std::move(parse), [self = Self()](Result<Parsed> parsed) {
    self->parsing_ = false;
    if (self->watch_ != nullptr) {
      self->Handle(std::move(parsed));
      self->Proceed();
    }
  });
}

void LaneConnection::Handle(Result<Parsed> parsed) {
  if (Result<> handled = parsed ? ActOn(*parsed) : Forward(parsed); !handled) {
    v1::Frame complaint;
    *complaint.mutable_error() = std::move(handled.error());
    Send(EncodeFrame(complaint));
  }
}

Result<> LaneConnection::ActOn(Parsed& parsed) {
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

Result<> LaneConnection::StartCall(Parsed& parsed) {
  const v1::Frame& frame = parsed.frame;
  const auto call = std::make_shared<LaneCall>(loop_, peer_, Self(), frame);
  if (!calls_.emplace(frame.call(), call).second) {
    return Fail(v1::REASON_INVALID_REQUEST, "call {} is still open", frame.call());
  }
  if (router_.Admit(*call, frame.method(), parsed.request_bytes)) {
    router_.Run(call, frame.method(), std::move(*parsed.request));
  }
  return {};
}

void LaneConnection::Send(std::string_view start, EncodedResponse rest) {
  if (watch_ == nullptr) {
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

void LaneConnection::Flush() {
  // A frame's start and its large reply go out in one turn.
  for (int pieces = 0; pieces < 2 && unsent_.Size() > 0 && watch_ != nullptr; ++pieces) {
    if (const std::optional<size_t> sent = SendSome(socket_, unsent_.Front())) {
      unsent_.Drop(*sent);
    } else {
      CloseSoon();
    }
  }
  Pace();
}

// Pauses reading while the client is over its limits, and resumes it afterwards.
void LaneConnection::Pace() {
  if (watch_ == nullptr) {
    return;
  }
  const bool must_wait = MustWait();
  watch_->Await({.readable = !must_wait && !read_to_end_, .writable = unsent_.Size() > 0});
  if (must_wait) {
    return;
  }
  if (paused_) {
    ProceedSoon();
  }
  for (Task& task : std::exchange(awaiting_catch_up_, {})) {
    loop_.Soon(std::move(task));
  }
}

bool LaneConnection::MustWait() {
  return IsBehind() || parsing_ ||
         (!sealed_ && peer_.held_bytes->MustWait(loop_, kMaxConnectionBytes));
}

void LaneConnection::WhenCaughtUp(Task task) {
  if (IsBehind()) {
    awaiting_catch_up_.push_back(std::move(task));
  } else {
    loop_.Soon(std::move(task));
  }
}

void LaneConnection::Seal() {
  sealed_ = true;
  shutdown(socket_.Get(), SHUT_RD);
  Pace();
}

bool LaneConnection::IsFlushed() const {
  return (read_to_end_ || !sealed_) && !paused_ && unsent_.Size() == 0;
}

void LaneConnection::Close() {
  // After Seal, keep the calls open. Abandoning them would end sessions that the next daemon
  // adopts.
  if (!sealed_) {
    PeerConnection::Close();
  }
}

void LaneConnection::AbandonCalls() {
  for (const auto& [number, call] : std::exchange(calls_, {})) {
    call->Abandon(Abandonment::kDisconnected);
  }
}

}  // namespace

void ServeLane(Connections& connections, const Router& router, Fd socket, const Peer& peer) {
  connections.Add(std::make_shared<LaneConnection>(connections, std::move(socket), peer, router));
}

}  // namespace tensorlease::daemon
