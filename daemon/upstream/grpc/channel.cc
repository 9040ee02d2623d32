#include "upstream/grpc/channel.h"

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <functional>

#include "upstream/grpc/wire.h"

namespace tensorlease::daemon {
namespace {

using inference::ModelStreamInferResponse;
using Kind = UpstreamFault::Kind;

ModelStreamInferResponse Parse(GrpcMessage bytes) {
  ModelStreamInferResponse message;
  if (!bytes.ParseInto(message)) {
    message.set_error_message(GrpcStatus::Unparsable().text);
    AddFinalFlag(message, false);
  }
  return message;
}

void RestoreId(const std::string& sent, const std::string& callers,
               ModelStreamInferResponse& message) {
  message.mutable_infer_response()->set_id(callers);
  absl::StrReplaceAll({{sent, callers.empty() ? "<id_unknown>" : callers}},
                      message.mutable_error_message());
}

Error ErrorIn(const ModelStreamInferResponse& message, bool from_backend) {
  Error error =
      ClassifyInference({from_backend ? Kind::kUncoded : Kind::kRefused, message.error_message()});
  if (!from_backend) {
    error.set_outcome(v1::OUTCOME_NOT_RUN);
  }
  return error;
}

}  // namespace

Channel::Channel(Scheduler& scheduler, std::shared_ptr<GrpcStream> stream, Duration linger,
                 Task on_closed)
    : scheduler_(scheduler),
      stream_(std::move(stream)),
      linger_(linger),
      on_closed_(std::move(on_closed)) {}

Task Channel::Submit(const Submission& submission, ReplySink sink,
                     std::weak_ptr<StartOrder>* last_start) {
  idle_timer_.reset();
  is_decoupled_ = sink.part != nullptr;
  const auto call = std::make_shared<Call>(
      Call{.number = ++calls_made_,
           .callers_id = submission.request.id(),
           .id = submission.request.id(),
           .sink = std::move(sink),
           .ends_sequence = submission.dispatch.sequence_id && submission.request.sequence_end()});
  // Plain replies come in order, but a decoupled model's are matched by id, so make the id unique.
  while (is_decoupled_ && HasRequest(call->id)) {
    call->id = fmt::format("tensorlease-{}", ++calls_made_);
  }
  by_id_.emplace(call->id, call);
  unwritten_.push_back(call);
  if (last_start != nullptr) {
    FollowStart(call, *last_start, BytesToEncode(submission));
  }
  ++unfinished_;
  scheduler_.OffloadIfLarge(
      BytesToEncode(submission),
      [submission, id = call->id] { return EncodeForGrpc(submission, id); },
      [self = shared_from_this(), call](GrpcMessage message) {
        --self->unfinished_;
        call->message = std::move(message);
        self->ended_ ? self->FailAll() : self->Write();
      });
  return [weak = weak_from_this(), weak_call = std::weak_ptr(call)] {
    const auto self = weak.lock();
    const CallPtr open = weak_call.lock();
    if (self != nullptr && open != nullptr && open->sink.done != nullptr) {
      self->Stop(open);
    }
  };
}

void Channel::FollowStart(const CallPtr& call, std::weak_ptr<StartOrder>& last, size_t bytes) {
  // A message that fits in one HTTP/2 frame cannot be overtaken.
  constexpr size_t kOneFrame = size_t{12} << 10;
  if (const std::shared_ptr<StartOrder> earlier = last.lock()) {
    call->follows_start = true;
    earlier->write_next = [weak = weak_from_this(), weak_call = std::weak_ptr(call)] {
      const auto self = weak.lock();
      const CallPtr next = weak_call.lock();
      if (self != nullptr && next != nullptr) {
        next->follows_start = false;
        self->Write();
      }
    };
  }
  if (call->follows_start || bytes > kOneFrame) {
    last = call->start = std::make_shared<StartOrder>();
  }
}

void Channel::Write() {
  if (is_writing_ || ended_ || unwritten_.empty() || unwritten_.front()->follows_start) {
    return;
  }
  const std::optional<GrpcMessage> message = std::exchange(unwritten_.front()->message, {});
  if (!message) {
    return;
  }
  unwritten_.front()->is_written = true;
  std::shared_ptr<StartOrder> start = std::move(unwritten_.front()->start);
  unwritten_.pop_front();
  is_writing_ = true;
  stream_->Write(*message, [self = shared_from_this(), start = std::move(start)](bool written) {
    if (written) {
      self->is_writing_ = false;
      self->Write();
    }
  });
  if (!std::exchange(has_begun_, true)) {
    Read();
  }
}

void Channel::Read() {
  const std::shared_ptr<Channel> self = shared_from_this();
  paused_.reset();
  stream_->Read(std::bind_front(&Channel::OnRead, self));
}

void Channel::Resume() {
  if (paused_ != nullptr) {
    ++pauses_;
    Read();
  }
}

void Channel::OnRead(std::optional<GrpcMessage> bytes) {
  if (!bytes) {
    ended_.emplace();
    stopping_.reset();
    TakeNoMore();
    ++unfinished_;
    stream_->Finish([self = shared_from_this()](GrpcStatus status) {
      --self->unfinished_;
      self->ended_ = std::move(status);
      self->FailAll();
    });
    return;
  }
  const size_t size = bytes->Size();
  if (stopping_) {
    stopping_->NoteResponse();
  }
  scheduler_.OffloadIfLarge(
      size, [bytes = std::move(*bytes)]() mutable { return Parse(std::move(bytes)); },
      std::bind_front(&Channel::OnMessage, shared_from_this()));
}

Channel::CallPtr Channel::FindCall(const std::string& id) const {
  auto found = by_id_.lower_bound(id);
  if (found != by_id_.end() && found->first == id) {
    return found->second;
  }
  if (by_id_.empty() || (is_decoupled_ && by_id_.size() > 1)) {
    return nullptr;
  }
  return std::ranges::min_element(by_id_, {},
                                  [](const auto& entry) { return entry.second->number; })
      ->second;
}

void Channel::OnMessage(ModelStreamInferResponse message) {
  const CallPtr call = FindCall(message.infer_response().id());
  if (call == nullptr) {
    // The message matches no request, so we can no longer match replies on this stream.
    TakeNoMore();
    stream_->Cancel();
    Read();
    return;
  }
  if (call->id != call->callers_id) {
    RestoreId(call->id, call->callers_id, message);
  }
  const auto& parameters = message.infer_response().parameters();
  const auto flag = parameters.find(kFinalFlag);
  const bool from_backend = flag != parameters.end();
  const bool is_error = !message.error_message().empty();
  const bool is_final = from_backend ? flag->second.bool_param() : is_error;

  TritonReply reply = {.response = DecodeFromGrpc(*message.mutable_infer_response())};
  if (is_error) {
    reply.response = Failure(ErrorIn(message, from_backend));
  } else if (!is_final && !is_decoupled_) {
    reply.response = Failure(
        Settled(MakeError(v1::REASON_MODEL_DECOUPLED, "the model was reloaded as a decoupled one"),
                v1::OUTCOME_RAN));
  }
  if (!reply.response && !call->first_error) {
    call->first_error = reply.response.error();
  }
  reply.original = std::move(message);

  if (!is_decoupled_ || !from_backend || call->is_stopped) {
    if (is_final) {
      Conclude(call, is_decoupled_ ? TritonReply() : std::move(reply));
    }
    Read();
    return;
  }
  paused_ = shared_from_this();
  call->has_ended = is_final;
  auto more = [weak = weak_from_this(), pause = pauses_,
               last = std::weak_ptr(is_final ? call : nullptr)] {
    const std::shared_ptr<Channel> self = weak.lock();
    if (self != nullptr && !last.expired()) {
      self->ConcludeSoon(last.lock());
    }
    if (self != nullptr && self->pauses_ == pause) {
      self->Resume();
    }
  };
  call->sink.part(std::move(reply), std::move(more));
}

// A stream is over only once its last response has been taken, or is no longer wanted.
void Channel::ConcludeSoon(const CallPtr& call) {
  scheduler_.Soon([self = shared_from_this(), call] {
    if (call->sink.done != nullptr) {
      self->Conclude(call, {});
    }
  });
}

void Channel::Conclude(const CallPtr& call, TritonReply reply) {
  const auto [from, to] = by_id_.equal_range(call->id);
  by_id_.erase(std::find_if(from, to, [&](const auto& entry) { return entry.second == call; }));
  stopped_ -= call->is_stopped ? 1 : 0;
  ReviewStop();
  if (by_id_.empty() && (call->ends_sequence || linger_ == Duration::zero())) {
    CloseIfIdle();
  } else if (by_id_.empty()) {
    idle_timer_ = scheduler_.After(linger_, [this] { CloseIfIdle(); });
  }
  if (call->first_error) {
    reply.response = Failure(std::move(*call->first_error));
  }
  std::exchange(call->sink, {}).done(std::move(reply));
}

void Channel::Stop(const CallPtr& call) {
  if (call->has_ended) {
    ConcludeSoon(call);
  } else if (!ended_ && !std::exchange(call->is_stopped, true)) {
    ++stopped_;
    ReviewStop();
  }
  Resume();
}

void Channel::ReviewStop() {
  if (stopped_ == 0 || (!is_decoupled_ && stopped_ < by_id_.size())) {
    stopping_.reset();
  } else if (!stopping_) {
    stopping_.emplace(scheduler_, [this] {
      const std::shared_ptr<Channel> self = shared_from_this();
      TakeNoMore();
      stream_->Cancel();
      Resume();
    });
  }
}

void Channel::CloseIfIdle() {
  if (by_id_.empty() && on_closed_) {
    stream_->CloseWrites();
    TakeNoMore();
  }
}

void Channel::TakeNoMore() {
  if (on_closed_) {
    std::exchange(on_closed_, nullptr)();
  }
}

void Channel::FailAll() {
  if (unfinished_ > 0) {
    return;
  }
  const GrpcStatus status = ended_.value();
  unwritten_.clear();
  for (const auto& [id, call] : std::exchange(by_id_, {})) {
    // Whatever its code, a stream that breaks proves nothing about the requests.
    Error error = call->first_error.value_or(ClassifyInference(
        {Kind::kBroken,
         status.IsOk() ? "the stream ended before its last response" : status.text}));
    if (call->first_error) {
      error.set_settled(false);
    } else if (!call->is_written) {
      error = Settled(std::move(error));
    }
    std::exchange(call->sink, {}).done({.response = Failure(std::move(error))});
  }
}

}  // namespace tensorlease::daemon
