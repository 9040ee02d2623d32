// One stream to Triton, and the requests on it. Triton submits them in order, which separate calls
// do not promise. They are to one model, since Triton cannot mix decoupled and plain replies.
#pragma once

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <deque>
#include <functional>

#include "upstream/grpc/quiet_cancel.h"
#include "upstream/grpc/wire.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {

// Keeps a sequence's start from overtaking an earlier, larger start on another stream, and taking
// the slot that the earlier one should get. It lives until its start has been written.
struct StartOrder : Immovable {
  ~StartOrder() { write_next(); }

  Task write_next = [] {};
};

class Channel : public std::enable_shared_from_this<Channel> {
 public:
  // It closes once it has had no request for `linger`. `on_closed` runs when it takes no more.
  Channel(Triton& triton, const Headers& headers, Duration linger, Task on_closed)
      : loop_(triton.loop),
        stream_(triton.grpc.OpenStream("ModelStreamInfer", {.headers = headers})),
        linger_(linger),
        on_closed_(std::move(on_closed)) {}

  bool HasRequest(const std::string& id) const { return by_id_.contains(id); }

  // Returns a task that abandons the request. It drops further responses, and cancels the stream at
  // a safe moment unless the request ends first. For a decoupled model that also fails the stream's
  // other requests. `last_start` refers to the model's latest start until that has been written.
  Task Submit(const Submission& submission, ReplySink sink,
              std::weak_ptr<StartOrder>* last_start = nullptr) {
    idle_timer_.reset();
    is_decoupled_ = sink.part != nullptr;
    const v1::InferRequest& request = submission.request;
    const auto call = std::make_shared<Call>(
        Call{.number = ++calls_made_,
             .callers_id = request.id(),
             .id = request.id(),
             .sink = std::move(sink),
             .ends_sequence = submission.dispatch.sequence_id && request.sequence_end()});
    // Plain replies come in order, but a decoupled model's are matched by id, so make it unique.
    while (is_decoupled_ && HasRequest(call->id)) {
      call->id = fmt::format("tensorlease-{}", ++calls_made_);
    }
    by_id_.emplace(call->id, call);
    unwritten_.push_back(call);
    const size_t bytes = BytesToEncode(submission);
    if (last_start != nullptr) {
      FollowStart(*call, *last_start, bytes);
    }
    ++unfinished_;
    loop_.OffloadIfLarge(bytes, std::bind_front(EncodeForGrpc, submission, call->id),
                         [this, self = shared_from_this(), call](GrpcMessage message) {
                           --unfinished_;
                           call->message = std::move(message);
                           ended_ ? FailAll() : Write();
                         });
    return WhileOpen(call, &Channel::Stop);
  }

  void CloseIfIdle() {
    if (by_id_.empty() && on_closed_) {
      stream_->CloseWrites();
      TakeNoMore();
    }
  }

 private:
  struct Call {
    uint64_t number = 0;
    std::string callers_id;
    std::string id;
    // Empty once the call has concluded.
    ReplySink sink;
    // Unset while a worker is encoding it, and once it has been written.
    std::optional<GrpcMessage> message;
    std::weak_ptr<StartOrder> earlier_start;
    std::shared_ptr<StartOrder> start;
    bool is_stopped = false;
    // Its last response has come, and has yet to be taken.
    bool has_ended = false;
    bool ends_sequence = false;
    std::optional<Error> first_error;
  };
  using CallPtr = std::shared_ptr<Call>;

  // Makes a task that passes the call to `method`, unless it has concluded.
  Task WhileOpen(const CallPtr& call, void (Channel::*method)(const CallPtr&)) {
    return IfAlive(weak_from_this(), [method, weak = std::weak_ptr(call)](Channel& self) {
      if (const CallPtr open = weak.lock(); open != nullptr && open->sink.done != nullptr) {
        (self.*method)(open);
      }
    });
  }

  void FollowStart(Call& call, std::weak_ptr<StartOrder>& last, size_t bytes) {
    // A message that fits in one HTTP/2 frame cannot be overtaken.
    constexpr size_t kOneFrame = size_t{12} << 10;
    call.earlier_start = last;
    if (!last.expired()) {
      last.lock()->write_next = IfAlive(weak_from_this(), &Channel::Write);
    }
    if (!last.expired() || bytes > kOneFrame) {
      last = call.start = std::make_shared<StartOrder>();
    }
  }

  void Write() {
    const CallPtr call = unwritten_.empty() ? nullptr : unwritten_.front();
    if (is_writing_ || ended_ || !call || !call->message || !call->earlier_start.expired()) {
      return;
    }
    unwritten_.pop_front();
    is_writing_ = true;
    stream_->Write(*std::exchange(call->message, {}),
                   [this, self = shared_from_this(), start = std::move(call->start)](bool written) {
                     is_writing_ = !written;
                     Write();
                   });
    // A stream can be read only once its first write has begun.
    if (call->number == 1) {
      Read();
    }
  }

  void Read() { stream_->Read(std::bind_front(&Channel::OnRead, shared_from_this())); }

  void Resume() {
    if (const std::shared_ptr<Channel> self = std::exchange(paused_, nullptr)) {
      ++pauses_;
      Read();
    }
  }

  void OnRead(std::optional<GrpcMessage> bytes) {
    if (!bytes) {
      ended_.emplace();
      stopping_.reset();
      TakeNoMore();
      ++unfinished_;
      stream_->Finish([this, self = shared_from_this()](GrpcStatus status) {
        --unfinished_;
        ended_ = std::move(status);
        FailAll();
      });
      return;
    }
    if (stopping_) {
      stopping_->NoteResponse();
    }
    const size_t size = bytes->Size();
    loop_.OffloadIfLarge(
        size, [whole = std::move(*bytes)]() mutable { return ParseStreamReply(whole); },
        std::bind_front(&Channel::OnMessage, shared_from_this()));
  }

  CallPtr FindCall(const std::string& id) const {
    if (HasRequest(id)) {
      return by_id_.lower_bound(id)->second;
    }
    if (by_id_.empty() || (is_decoupled_ && by_id_.size() > 1)) {
      return nullptr;
    }
    const auto number = [](const auto& entry) { return entry.second->number; };
    return std::ranges::min_element(by_id_, {}, number)->second;
  }

  void OnMessage(inference::ModelStreamInferResponse message) {
    const CallPtr call = FindCall(message.infer_response().id());
    if (call == nullptr) {
      // The message matches no request, so we can no longer match replies on this stream.
      TakeNoMore();
      stream_->Cancel();
      Read();
      return;
    }
    if (call->id != call->callers_id) {
      message.mutable_infer_response()->set_id(call->callers_id);
      absl::StrReplaceAll(
          {{call->id, call->callers_id.empty() ? "<id_unknown>" : call->callers_id}},
          message.mutable_error_message());
    }
    auto [reply, from_backend, is_final] = DecodeStreamReply(std::move(message));
    if (reply.response && !is_final && !is_decoupled_) {
      const Error reloaded =
          MakeError(v1::REASON_MODEL_DECOUPLED, "the model was reloaded as a decoupled one");
      reply.response = Failure(Settled(reloaded, v1::OUTCOME_RAN));
    }
    if (!reply.response && !call->first_error) {
      call->first_error = reply.response.error();
    }
    if (is_decoupled_ && from_backend && !call->is_stopped) {
      call->has_ended = is_final;
      Deliver(call, std::move(reply));
      return;
    }
    if (is_final) {
      Conclude(call, is_decoupled_ ? TritonReply() : std::move(reply));
    }
    Read();
  }

  // Stops reading until the part has been taken.
  void Deliver(const CallPtr& call, TritonReply part) {
    paused_ = shared_from_this();
    Task end = call->has_ended ? WhileOpen(call, &Channel::ConcludeStream) : nullptr;
    auto more = [pause = pauses_, end = std::move(end)](Channel& self) mutable {
      if (end != nullptr) {
        self.loop_.Soon(std::exchange(end, nullptr));
      }
      if (self.pauses_ == pause) {
        self.Resume();
      }
    };
    call->sink.part(std::move(part), IfAlive(weak_from_this(), std::move(more)));
  }

  // A stream is over only once its last response has been taken, or is no longer wanted.
  void ConcludeStream(const CallPtr& call) { Conclude(call, {}); }

  void Conclude(const CallPtr& call, TritonReply reply) {
    const auto [from, to] = by_id_.equal_range(call->id);
    by_id_.erase(std::find_if(from, to, [&](const auto& entry) { return entry.second == call; }));
    stopped_ -= call->is_stopped ? 1 : 0;
    ReviewStop();
    if (call->ends_sequence || linger_ == Duration::zero()) {
      CloseIfIdle();
    } else if (by_id_.empty()) {
      idle_timer_ = loop_.After(linger_, [this] { CloseIfIdle(); });
    }
    if (call->first_error) {
      reply.response = Failure(std::move(*call->first_error));
    }
    std::exchange(call->sink, {}).done(std::move(reply));
  }

  void Stop(const CallPtr& call) {
    if (call->has_ended) {
      loop_.Soon(WhileOpen(call, &Channel::ConcludeStream));
    } else if (!ended_ && !std::exchange(call->is_stopped, true)) {
      ++stopped_;
      ReviewStop();
    }
    Resume();
  }

  void ReviewStop() {
    if (stopped_ == 0 || (!is_decoupled_ && stopped_ < by_id_.size())) {
      stopping_.reset();
    } else if (!stopping_) {
      stopping_.emplace(loop_, IfAlive(weak_from_this(), [](Channel& self) {
                          self.TakeNoMore();
                          self.stream_->Cancel();
                          self.Resume();
                        }));
    }
  }

  void TakeNoMore() {
    if (on_closed_) {
      std::exchange(on_closed_, nullptr)();
    }
  }

  void FailAll() {
    if (unfinished_ > 0) {
      return;
    }
    // Whatever its code, a stream that breaks proves nothing about the requests.
    const Error broken = ClassifyInference(
        {UpstreamFault::Kind::kBroken,
         ended_->IsOk() ? "the stream ended before its last response" : ended_->text});
    unwritten_.clear();
    for (const auto& [id, call] : std::exchange(by_id_, {})) {
      Error error = call->first_error.value_or(broken);
      if (call->first_error) {
        error.set_settled(false);
      } else if (call->message) {
        error = Settled(std::move(error));
      }
      std::exchange(call->sink, {}).done({.response = Failure(std::move(error))});
    }
  }

  Loop& loop_;
  std::shared_ptr<GrpcStream> stream_;
  Duration linger_;
  // Null once the channel accepts no more requests.
  Task on_closed_;
  // The open calls. Those with one id are in order.
  std::multimap<std::string, CallPtr> by_id_;
  std::deque<CallPtr> unwritten_;
  // Counts the workers that are encoding requests, and the wait for the final status. No call may
  // fail until it is zero.
  size_t unfinished_ = 0;
  size_t stopped_ = 0;
  uint64_t calls_made_ = 0;
  bool is_decoupled_ = false;
  // It stays set after a write has failed.
  bool is_writing_ = false;
  // Keeps the channel alive while reading is paused.
  std::shared_ptr<Channel> paused_;
  uint64_t pauses_ = 0;
  std::optional<QuietCancel> stopping_;
  Timer idle_timer_;
  std::optional<GrpcStatus> ended_;
};

}  // namespace tensorlease::daemon
