// Serves Triton's ModelStreamInfer, submitting each request to the broker separately. As with
// Triton, ordinary models are answered in request order, and decoupled ones as their responses
// arrive. An error is sent as a message, unless the header `triton_grpc_error` asks for a model's
// error to end the stream.
#include <list>
#include <set>

#include "api/triton/triton_api.h"
#include "upstream/grpc/wire.h"

namespace tensorlease::daemon {
namespace {

// Detects a stream whose client waits for each response before it sends the next request. Order
// cannot be lost then, so its requests may go over HTTP, which is faster.
//
// If that client does send early, the request waits for the previous one so as not to overtake it.
// From then on, all of the stream's requests go to Triton on a stream.
class LockStep {
 public:
  explicit LockStep(Scheduler& scheduler) : scheduler_(scheduler) {}

  // Runs `submit` now or later, and tells it whether the request may go over HTTP.
  void Admit(Function<void(bool)> submit) {
    const bool is_steady = !has_sent_early_ && quick_answers_ >= kAnswersUntilSteady;
    sent_ = scheduler_.Now();
    if (++unanswered_ == 1) {
      submit(is_steady);
    } else if (is_steady) {
      has_sent_early_ = true;
      held_ = std::move(submit);
      ReleaseAfter(kLongestHold);
    } else {
      Reset();
      submit(false);
    }
  }

  // The latest request cannot go over HTTP, so the next has no reason to wait for it.
  void Reset() { quick_answers_ = 0; }

  void NoteAnswer() {
    if (--unanswered_ > 0 || scheduler_.Now() - sent_ > kQuickAnswer) {
      Reset();
    } else if (quick_answers_ < kAnswersUntilSteady) {
      ++quick_answers_;
    }
    if (held_) {
      ReleaseAfter({});
    }
  }

 private:
  static constexpr int kAnswersUntilSteady = 8;
  // For a slower model, HTTP gains nothing that a caller would notice.
  static constexpr Duration kQuickAnswer = std::chrono::milliseconds(10);
  // The model may be waiting for the request that is held.
  static constexpr Duration kLongestHold = std::chrono::milliseconds(100);

  void ReleaseAfter(Duration delay) {
    release_ = scheduler_.After(delay, [this] { std::exchange(held_, nullptr)(false); });
  }

  Scheduler& scheduler_;
  int unanswered_ = 0;
  // The number of consecutive fast responses to requests that did not overlap.
  int quick_answers_ = 0;
  bool has_sent_early_ = false;
  TimePoint sent_;
  Function<void(bool)> held_;
  Timer release_;
};

class InferStream : public std::enable_shared_from_this<InferStream> {
 public:
  InferStream(ApiContext& context, GrpcCallPtr call) : context_(context), call_(std::move(call)) {}

  void Start() {
    call_->OnAbandoned([self = shared_from_this()](Abandonment how, const Error& cause) {
      self->AbandonAll(cause, /*stop_models=*/how == Abandonment::kCancelled);
    });
    Proceed();
  }

 private:
  // One request, until its last message has been written.
  struct Slot {
    std::string id;
    std::string model;
    bool starts_sequence = false;
    std::weak_ptr<Request> inference;
    uint64_t bytes = 0;
    bool keeps_order = true;
    std::optional<relay::RelayResponse> answer;
  };
  using SlotPtr = std::shared_ptr<Slot>;

  // A client that is far ahead is slowed by not reading from it.
  void Proceed() {
    if (client_finished_ && open_.empty()) {
      call_->EndStream();
    }
    // Every reply may be waiting for a sequence start, which needs a slot that only a later request
    // frees. So keep reading in that case.
    const bool may_be_stuck = !line_.empty() && line_.front()->starts_sequence;
    const bool has_room = held_bytes_ < kMaxConnectionBytes || may_be_stuck;
    if (!client_finished_ && has_room && !std::exchange(receiving_, true)) {
      call_->Receive(std::bind_front(&InferStream::OnReceived, shared_from_this()));
    }
  }

  void OnReceived(std::optional<std::string> bytes) {
    if (bytes) {
      ParseInferRequest(context_.loop, std::move(*bytes),
                        std::bind_front(&InferStream::OnParsed, shared_from_this()));
    } else {
      client_finished_ = true;
      Proceed();
    }
  }

  void OnParsed(InTritonsTerms<RelayedRequest> parsed) {
    if (!parsed) {
      EndWith(parsed.error());
      return;
    }
    lock_step_.Admit(IfAlive(weak_from_this(), [relayed = std::move(*parsed)](
                                                   InferStream& self, bool may_use_http) mutable {
      relayed.may_leave_channel = may_use_http;
      self.Open(std::move(relayed));
    }));
  }

  void Open(RelayedRequest relayed) {
    receiving_ = false;
    if (call_->IsOver()) {
      return;
    }
    const auto slot = std::make_shared<Slot>(
        Slot{.id = relayed.original.id(), .model = relayed.original.model_name()});
    open_.insert(slot);
    line_.push_back(slot);
    if (Hold(*slot, kCallBytes + relayed.original_bytes)) {
      Submit(std::move(relayed), slot);
    }
    Proceed();
  }

  void Submit(RelayedRequest relayed, const SlotPtr& slot) {
    if (const auto translated = Translate(context_, *call_, relayed); !translated) {
      OnDone(slot, AsRelayed(Forward(translated)));
      return;
    }
    slot->starts_sequence = relayed.native.sequence_start();
    if (relayed.native.has_sequence()) {
      lock_step_.Reset();
    }
    relayed.channel = channel_;
    RelaySink sink = {.part = std::bind_front(&InferStream::OnPart, shared_from_this(), slot),
                      .done = std::bind_front(&InferStream::OnDone, shared_from_this(), slot)};
    slot->inference = SubmitRelayed(context_, *call_, std::move(relayed), std::move(sink));
  }

  void OnPart(const SlotPtr& slot, relay::RelayResponse answer, Task more) {
    if (answer.is_decoupled()) {
      lock_step_.Reset();
      slot->keeps_order = false;
      line_.remove(slot);
      WriteInOrder();
    } else if (errors_end_it_ && !answer.part().error_message().empty()) {
      // Errors on Triton's stream have no code, so use INTERNAL.
      EndWith({.code = grpc::INTERNAL, .text = answer.part().error_message()});
    } else {
      call_->Send(std::move(*answer.mutable_part()), std::move(more));
    }
  }

  void OnDone(const SlotPtr& slot, relay::RelayResponse answer) {
    if (answer.has_part()) {
      AddFinalFlag(*answer.mutable_part(), true);
      Hold(*slot, kCallBytes + answer.part().ByteSizeLong());
    }
    slot->answer = std::move(answer);
    lock_step_.NoteAnswer();
    if (slot->keeps_order) {
      WriteInOrder();
    } else {
      WriteLast(slot);
    }
  }

  void WriteInOrder() {
    while (!line_.empty() && line_.front()->answer) {
      const SlotPtr slot = std::move(line_.front());
      line_.pop_front();
      WriteLast(slot);
    }
  }

  void WriteLast(const SlotPtr& slot) {
    Task written = IfAlive(weak_from_this(), [closed = std::weak_ptr(slot)](InferStream& self) {
      self.Close(closed.lock());
    });
    relay::RelayResponse answer = std::move(*slot->answer);
    const relay::Failure& failure = answer.failure();
    const bool model_failed =
        failure.has_cause() && failure.cause().outcome() != v1::OUTCOME_NOT_RUN;
    if (model_failed && errors_end_it_) {
      EndWith({failure.code(), failure.text()});
    } else if (answer.has_failure()) {
      inference::ModelStreamInferResponse message;
      message.set_error_message(failure.text());
      message.mutable_infer_response()->set_id(slot->id);
      if (model_failed) {
        message.mutable_infer_response()->set_model_name(slot->model);
        AddFinalFlag(message, true);
      }
      call_->Send(std::move(message), std::move(written));
    } else if (answer.has_part()) {
      call_->Send(std::move(*answer.mutable_part()), std::move(written));
    } else {
      context_.loop.Soon(std::move(written));
    }
  }

  // Ends the stream, and returns false, if its connection holds too much.
  bool Hold(Slot& slot, uint64_t bytes) {
    held_bytes_ = held_bytes_ - std::exchange(slot.bytes, bytes) + bytes;
    call_->HoldOnly(held_bytes_);
    const Result<> room = call_->From().CheckRoom(kMostRelayedBytes);
    if (!room) {
      EndWith({.code = grpc::RESOURCE_EXHAUSTED, .text = room.error().message()});
    }
    return room.has_value();
  }

  void Close(const SlotPtr& slot) {
    if (open_.erase(slot) > 0) {
      held_bytes_ -= slot->bytes;
      call_->HoldOnly(held_bytes_);
      Proceed();
    }
  }

  void EndWith(const GrpcStatus& status) {
    call_->FinishWith(status);
    context_.loop.Soon([self = shared_from_this()] {
      self->AbandonAll(MakeError(v1::REASON_CANCELLED, "the stream ended"), /*stop_models=*/true);
    });
  }

  void AbandonAll(const Error& cause, bool stop_models) {
    // Fail the call first, so that its status is the timeout or cancellation, not a request's
    // error.
    call_->Fail(cause);
    for (const SlotPtr& slot : std::exchange(open_, {})) {
      if (const std::shared_ptr<Request> inference = slot->inference.lock()) {
        inference->Abandon(cause, stop_models);
      }
    }
  }

  ApiContext& context_;
  GrpcCallPtr call_;
  const bool errors_end_it_ = call_->Header("triton_grpc_error") == "true";
  // The bytes that the open slots hold.
  uint64_t held_bytes_ = 0;
  std::set<SlotPtr> open_;
  // The requests whose responses must be written in order, and have not been written yet.
  std::list<SlotPtr> line_;
  // This is even, so it cannot collide with a sequence's channel, which is odd.
  const uint64_t channel_ = 2 * ++context_.streams_opened;
  LockStep lock_step_{context_.loop};
  bool receiving_ = false;
  bool client_finished_ = false;
};

}  // namespace

void ServeInferStream(ApiContext& context, const GrpcCallPtr& call) {
  std::make_shared<InferStream>(context, call)->Start();
}

}  // namespace tensorlease::daemon
