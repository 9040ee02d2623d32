// Serves Triton's ModelStreamInfer, submitting each request to the broker separately. As with
// Triton, ordinary models are answered in request order, and decoupled ones as their responses
// arrive. An error is sent as a message, unless the header `triton_grpc_error` asks for a model's
// error to end the stream.
#include <list>
#include <set>

#include "api/triton/lock_step.h"
#include "api/triton/triton_api.h"
#include "upstream/grpc/wire.h"

namespace tensorlease::daemon {
namespace {

using inference::ModelStreamInferResponse;

class InferStream : public std::enable_shared_from_this<InferStream> {
 public:
  InferStream(ApiContext& context, GrpcCallPtr call)
      : context_(context),
        loop_(context.loop),
        call_(std::move(call)),
        errors_end_it_(call_->Header("triton_grpc_error") == "true") {}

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
    bool answered = false;
    std::optional<ModelStreamInferResponse> last_message;
    // Set if the model itself failed.
    std::optional<GrpcStatus> failure;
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
      ParseInferRequest(loop_, std::move(*bytes),
                        std::bind_front(&InferStream::OnParsed, shared_from_this()));
    } else {
      client_finished_ = true;
      Proceed();
    }
  }

  void OnParsed(InTritonsTerms<ParsedRequest> parsed) {
    if (!parsed) {
      EndWith(parsed.error());
      return;
    }
    lock_step_.Admit([weak = weak_from_this(), request = std::move(*parsed)](bool http) mutable {
      if (const auto self = weak.lock()) {
        self->Open(std::move(request), http);
      }
    });
  }

  void Open(ParsedRequest parsed, bool may_use_http) {
    receiving_ = false;
    if (call_->IsOver()) {
      return;
    }
    const auto slot = std::make_shared<Slot>(
        Slot{.id = parsed.request.id(), .model = parsed.request.model_name()});
    open_.insert(slot);
    line_.push_back(slot);
    if (Hold(*slot, kCallBytes + parsed.bytes)) {
      Submit(std::move(parsed), slot, may_use_http);
    }
    Proceed();
  }

  void Submit(ParsedRequest parsed, const SlotPtr& slot, bool may_use_http) {
    InTritonsTerms<Translation> translated =
        TranslateForCaller(loop_, context_.broker, *call_, std::move(parsed));
    if (!translated) {
      OnDone(slot, AsRelayed(translated.error()));
      return;
    }
    slot->starts_sequence = translated->request.sequence_start();
    if (translated->request.has_sequence()) {
      lock_step_.Reset();
    }
    translated->asked.channel = channel_;
    translated->asked.may_leave_channel = may_use_http;
    RelaySink sink = {.part = std::bind_front(&InferStream::OnPart, shared_from_this(), slot),
                      .done = std::bind_front(&InferStream::OnDone, shared_from_this(), slot)};
    slot->inference = SubmitRelayed(context_, *call_, std::move(*translated), std::move(sink));
  }

  void LeaveLine(const SlotPtr& slot) {
    lock_step_.Reset();
    slot->keeps_order = false;
    line_.remove(slot);
    WriteInOrder();
  }

  void OnPart(const SlotPtr& slot, relay::RelayResponse answer, Task more) {
    if (answer.is_decoupled()) {
      LeaveLine(slot);
    } else if (errors_end_it_ && !answer.part().error_message().empty()) {
      // Errors on Triton's stream have no code, so use INTERNAL.
      EndWith({.code = grpc::INTERNAL, .text = answer.part().error_message()});
    } else {
      call_->Send(std::move(*answer.mutable_part()), std::move(more));
    }
  }

  void OnDone(const SlotPtr& slot, relay::RelayResponse answer) {
    if (answer.has_failure()) {
      const relay::Failure& failure = answer.failure();
      ModelStreamInferResponse& message = slot->last_message.emplace();
      message.set_error_message(failure.text());
      message.mutable_infer_response()->set_id(slot->id);
      if (failure.has_cause() && failure.cause().outcome() != v1::OUTCOME_NOT_RUN) {
        slot->failure = StatusOf(failure);
        message.mutable_infer_response()->set_model_name(slot->model);
        AddFinalFlag(message, true);
      }
    } else if (answer.has_part()) {
      ModelStreamInferResponse& message = *answer.mutable_part();
      AddFinalFlag(message, true);
      Hold(*slot, kCallBytes + message.ByteSizeLong());
      slot->last_message = std::move(message);
    }
    slot->answered = true;
    lock_step_.NoteAnswer();
    if (slot->keeps_order) {
      WriteInOrder();
    } else {
      WriteLast(slot);
    }
  }

  void WriteInOrder() {
    while (!line_.empty() && line_.front()->answered) {
      const SlotPtr slot = std::move(line_.front());
      line_.pop_front();
      WriteLast(slot);
    }
  }

  void WriteLast(const SlotPtr& slot) {
    Task written = [weak = weak_from_this(), closed = std::weak_ptr(slot)] {
      if (const auto self = weak.lock()) {
        self->Close(closed.lock());
      }
    };
    if (slot->failure && errors_end_it_) {
      EndWith(*slot->failure);
    } else if (auto message = std::exchange(slot->last_message, std::nullopt)) {
      call_->Send(std::move(*message), std::move(written));
    } else {
      loop_.Soon(std::move(written));
    }
  }

  // Ends the stream, and returns false, if its connection holds too much.
  bool Hold(Slot& slot, uint64_t bytes) {
    held_bytes_ = held_bytes_ - std::exchange(slot.bytes, bytes) + bytes;
    call_->HoldOnly(held_bytes_);
    const Result<> room = CheckRoom(*call_);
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
    loop_.Soon([self = shared_from_this()] {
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
  Loop& loop_;
  GrpcCallPtr call_;
  const bool errors_end_it_;
  // The bytes that the open slots hold.
  uint64_t held_bytes_ = 0;
  std::set<SlotPtr> open_;
  // The requests whose responses must be written in order, and have not been written yet.
  std::list<SlotPtr> line_;
  // This is even, so it cannot collide with a sequence's channel, which is odd.
  const uint64_t channel_ = 2 * ++context_.streams_opened;
  LockStep lock_step_{loop_};
  bool receiving_ = false;
  bool client_finished_ = false;
};

}  // namespace

void ServeInferStream(ApiContext& context, const GrpcCallPtr& call) {
  std::make_shared<InferStream>(context, call)->Start();
}

}  // namespace tensorlease::daemon
