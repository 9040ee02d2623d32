#include "api/transport/lane.h"

#include <google/protobuf/wire_format_lite.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <boost/endian/conversion.hpp>
#include <boost/unordered/unordered_flat_map.hpp>
#include <list>

#include "api/context.h"

namespace tensorlease::daemon {
namespace {

// A frame adds little to the size of its request.
constexpr uint64_t kMaxFrameBytes = kMaxRequestBytes + kMaxNameBytes;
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

// Without an error, the frame says that the stream is complete.
Outgoing LastFrame(uint64_t call, const Error* error) {
  v1::Frame frame;
  frame.set_call(call);
  if (error != nullptr) {
    *frame.mutable_error() = *error;
  } else {
    frame.set_end(true);
  }
  return {.bytes = EncodeFrame(frame)};
}

class LaneCall;

class LaneConnection final : public PeerConnection {
 public:
  LaneConnection(const Router& router, Fd accepted, const Caller& peer)
      : PeerConnection(router.Context().loop, std::move(accepted), peer), router_(router) {}

 private:
  friend class LaneCall;

  void Take(std::optional<std::string_view> bytes) override {
    if (bytes) {
      inbox_.Append(*bytes);
    } else if (sealed_) {
      read_to_end_ = true;
    } else {
      Close();
    }
  }

  void Advance() override {
    paused_ = false;
    while (IsOpen() && !MustPause()) {
      if (!HandleNextFrame()) {
        return;
      }
    }
    paused_ = true;
  }

  // Returns false if more bytes must come first.
  bool HandleNextFrame() {
    const std::optional<Inbox::Prefix> prefix = inbox_.Next();
    if (!prefix) {
      return false;
    }
    if (prefix->length > kMaxFrameBytes) {
      inbox_.Drop();
      Handle(Failure(TooLarge(prefix->length)));
      return true;
    }
    inbox_.MakeRoom();
    if (inbox_.Missing() > 0) {
      return false;
    }
    if (prefix->length > kLargeMessageBytes) {
      ParseOnWorker(inbox_.Take());
    } else {
      Result<v1::Frame> frame = ParseFrame(inbox_.Arrived());
      inbox_.Drop();
      Handle(ParseRequest(router_, std::move(frame)));
    }
    return true;
  }

  void ParseOnWorker(std::string bytes) {
    parsing_ = true;
    auto parse = [&router = router_, bytes = std::move(bytes)]() mutable {
      // The bytes are freed on the worker too, and before the request is copied out of the frame.
      Result<v1::Frame> frame = ParseFrame(std::exchange(bytes, {}));
      return ParseRequest(router, std::move(frame));
    };
    loop.Offload(std::move(parse), [this, alive = shared_from_this()](Result<Parsed> parsed) {
      parsing_ = false;
      if (IsOpen()) {
        Handle(std::move(parsed));
        Proceed();
      }
    });
  }

  // A bad frame is answered with an error for call 0, and skipped.
  void Handle(Result<Parsed> parsed) {
    if (const Result<> handled = parsed ? ActOn(*parsed) : Forward(parsed); !handled) {
      Send(LastFrame(0, &handled.error()));
    }
  }

  Result<> ActOn(Parsed& parsed);
  void AbandonCalls() override;
  void Send(Outgoing frame);
  void Flush() override;
  void Pace();

  bool IsBehind() const { return outbox_.Size() + announced_.Used() > kBacklogBytes; }
  bool MustPause() { return IsBehind() || parsing_ || (!sealed_ && MustWait(kMaxConnectionBytes)); }

  bool HasCalls() const override { return !calls_.empty(); }

  bool IsFlushed() const override {
    return (read_to_end_ || !sealed_) && !paused_ && outbox_.Size() == 0;
  }

  void Seal() override {
    sealed_ = true;
    shutdown(socket.Get(), SHUT_RD);
    Pace();
  }

  // After Seal, the calls stay open. Abandoning them would end sessions that the next daemon
  // adopts.
  void Close() override {
    if (!sealed_) {
      PeerConnection::Close();
    }
  }

  const Router& router_;
  Inbox inbox_{Inbox::kLane};
  Outbox outbox_;
  Account announced_;
  // There may be frames that were read and not handled.
  bool paused_ = false;
  // A worker is parsing a large frame, and later frames wait for it.
  bool parsing_ = false;
  bool sealed_ = false;
  bool read_to_end_ = false;
  boost::unordered_flat_map<uint64_t, std::shared_ptr<LaneCall>> calls_;
  std::vector<Task> awaiting_catch_up_;
};

class LaneCall final : public Call {
 public:
  LaneCall(LaneConnection& lane, const v1::Frame& request)
      : Call(lane),
        lane_(lane),
        number_(request.call()),
        credit_(request.window() > 0 ? request.window() : kUnlimited) {}

  void AnnounceResponse(uint64_t bytes) override { announced_ = Charge(lane_.announced_, bytes); }

  void AddCredit(uint32_t credit) {
    credit_ = std::min(credit_ + credit, kUnlimited);
    for (; credit_ > 0 && !awaiting_credit_.empty(); --credit_) {
      Outgoing reply = std::move(awaiting_credit_.front());
      awaiting_credit_.pop_front();
      const size_t size = reply.bytes.size();
      lane_.Send({std::move(reply.bytes), {lane_.replies, size}, std::move(reply.taken)});
    }
  }

 private:
  // More than a stream can use, and far from overflowing.
  static constexpr uint64_t kUnlimited = uint64_t{1} << 62;

  std::string PrefixFor(size_t size) const override { return EncodeReplyHeader(number_, size); }
  void Write(Outgoing reply, bool is_last) override;
  // A stream ends by itself only after its last reply was taken, so none awaits credit then.
  void WriteEnd(const Error* error) override { Write(LastFrame(number_, error), /*is_last=*/true); }

  LaneConnection& lane_;
  uint64_t number_;
  // How many more replies the client accepts.
  uint64_t credit_;
  std::list<Outgoing> awaiting_credit_;
  Charge announced_;
};

Result<> LaneConnection::ActOn(Parsed& parsed) {
  const v1::Frame& frame = parsed.frame;
  if (frame.call() == 0) {
    return Fail(v1::REASON_INVALID_REQUEST, "a frame needs a call number other than 0");
  }
  if (parsed.request) {
    const auto call = std::make_shared<LaneCall>(*this, frame);
    if (!calls_.emplace(frame.call(), call).second) {
      return Fail(v1::REASON_INVALID_REQUEST, "call {} is still open", frame.call());
    }
    if (router_.Admit(*call, frame.method(), parsed.request_bytes)) {
      router_.Run(call, frame.method(), std::move(*parsed.request));
    }
    return {};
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

void LaneCall::Write(Outgoing reply, bool is_last) {
  if (is_last) {
    awaiting_credit_.clear();
    announced_ = {};
    lane_.Send(std::move(reply));
    lane_.calls_.erase(uint64_t{number_});
    return;
  }
  // A reply that waits for credit does not count as unread, because the client may need another
  // call's reply before it reads this one.
  awaiting_credit_.push_back({.bytes = std::move(reply.bytes), .taken = std::move(reply.taken)});
  AddCredit(0);
}

void LaneConnection::Send(Outgoing frame) {
  if (!IsOpen()) {
    return;
  }
  if (frame.taken != nullptr) {
    awaiting_catch_up_.push_back(std::exchange(frame.taken, nullptr));
  }
  const bool was_empty = outbox_.Size() == 0;
  outbox_.Append(std::move(frame));
  if (was_empty) {
    Flush();
  } else {
    Pace();
  }
}

void LaneConnection::Flush() {
  if (IsOpen() && outbox_.Size() > 0) {
    if (const std::optional<size_t> sent = SendSome(socket, outbox_.Front())) {
      outbox_.Drop(loop, *sent);
    } else {
      CloseSoon();
    }
  }
  Pace();
}

// Pauses reading while the client is over its limits, and resumes it afterwards.
void LaneConnection::Pace() {
  if (!IsOpen()) {
    return;
  }
  const bool must_pause = MustPause();
  watch_->Await({.readable = !must_pause && !read_to_end_, .writable = outbox_.Size() > 0});
  if (paused_ && !must_pause) {
    ProceedSoon();
  }
  if (!IsBehind()) {
    loop.Wake(awaiting_catch_up_);
  }
}

void LaneConnection::AbandonCalls() {
  for (const auto& [number, call] : std::exchange(calls_, {})) {
    call->Abandon(Abandonment::kDisconnected);
  }
  inbox_.Clear();
  outbox_ = {};
  awaiting_catch_up_.clear();
}

}  // namespace

std::shared_ptr<PeerConnection> ServeLane(const Router& router, Fd socket, const Caller& caller) {
  return std::make_shared<LaneConnection>(router, std::move(socket), caller);
}

Result<v1::Frame> ParseFrame(std::string_view bytes) {
  v1::Frame frame;
  if (!frame.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return Fail(v1::REASON_INVALID_REQUEST, "these {} bytes are not a valid Frame", bytes.size());
  }
  return frame;
}

std::string EncodeFrame(const v1::Frame& frame) {
  std::string bytes(Inbox::kLane, '\0');
  boost::endian::store_little_u32(reinterpret_cast<uint8_t*>(bytes.data()), frame.ByteSizeLong());
  frame.AppendToString(&bytes);
  return bytes;
}

std::string EncodeReplyHeader(uint64_t call, size_t reply_size) {
  using Wire = google::protobuf::internal::WireFormatLite;
  std::array<uint8_t, 32> bytes{};
  uint8_t* const frame = &bytes[Inbox::kLane];
  uint8_t* end = Wire::WriteUInt64ToArray(v1::Frame::kCallFieldNumber, call, frame);
  end = Wire::WriteTagToArray(v1::Frame::kReplyFieldNumber, Wire::WIRETYPE_LENGTH_DELIMITED, end);
  end = Wire::WriteUInt64NoTagToArray(reply_size, end);
  boost::endian::store_little_u32(bytes.data(), (end - frame) + reply_size);
  return {bytes.data(), end};
}

}  // namespace tensorlease::daemon
