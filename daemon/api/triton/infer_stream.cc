#include "api/triton/infer_stream.h"

#include <list>
#include <map>
#include <set>

#include "api/triton/lock_step.h"
#include "api/triton/relayed_inference.h"
#include "broker/api_limits.h"
#include "upstream/grpc/wire.h"

namespace tensorlease::daemon {
namespace {

using inference::ModelStreamInferResponse;

class InferStream : public std::enable_shared_from_this<InferStream> {
 public:
  InferStream(InferenceContext& context, GrpcCallPtr call)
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
      RecordFailure(*slot, translated.error());
      Conclude(slot);
      return;
    }
    slot->starts_sequence = translated->request.sequence_start();
    if (translated->request.has_sequence()) {
      lock_step_.Reset();
    }
    const std::shared_ptr<InferStream> self = shared_from_this();
    RelayAnswer answer = {.on_decoupled = std::bind_front(&InferStream::LeaveLine, self, slot),
                          .part = std::bind_front(&InferStream::OnPart, self),
                          .done = std::bind_front(&InferStream::OnDone, self, slot)};
    slot->inference = SubmitRelayed(
        context_, *call_, std::move(*translated), std::move(answer),
        {.order = OrderFor(slot->model), .channel = channel_, .may_use_http = may_use_http});
  }

  std::shared_ptr<SendOrder> OrderFor(const std::string& model) {
    std::erase_if(orders_, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<SendOrder> order = orders_[model].lock();
    if (order == nullptr) {
      order = std::make_shared<SendOrder>();
      orders_[model] = order;
    }
    return order;
  }

  void LeaveLine(const SlotPtr& slot) {
    lock_step_.Reset();
    slot->keeps_order = false;
    line_.remove(slot);
    WriteInOrder();
  }

  void OnPart(ModelStreamInferResponse message, Task more) {
    if (errors_end_it_ && !message.error_message().empty()) {
      // Errors on Triton's stream have no code, so use INTERNAL.
      EndWith({.code = GrpcStatus::kInternal, .text = message.error_message()});
    } else {
      call_->Send(std::move(message), std::move(more));
    }
  }

  void OnDone(const SlotPtr& slot,
              tl::expected<std::optional<ModelStreamInferResponse>, RelayFailure> answer) {
    if (!answer) {
      ModelStreamInferResponse& message = RecordFailure(*slot, answer.error().status);
      if (answer.error().reached_model) {
        slot->failure = answer.error().status;
        message.mutable_infer_response()->set_model_name(slot->model);
        AddFinalFlag(message, true);
      }
    } else if (std::optional<ModelStreamInferResponse>& message = *answer) {
      AddFinalFlag(*message, true);
      Hold(*slot, kCallBytes + message->ByteSizeLong());
      slot->last_message = std::move(message);
    }
    Conclude(slot);
  }

  static ModelStreamInferResponse& RecordFailure(Slot& slot, const GrpcStatus& status) {
    ModelStreamInferResponse& message = slot.last_message.emplace();
    message.set_error_message(status.text);
    message.mutable_infer_response()->set_id(slot.id);
    return message;
  }

  void Conclude(const SlotPtr& slot) {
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
      EndWith({.code = GrpcStatus::kResourceExhausted, .text = room.error().message()});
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
    AbandonAllSoon();
  }

  void AbandonAllSoon() {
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

  InferenceContext& context_;
  Loop& loop_;
  GrpcCallPtr call_;
  const bool errors_end_it_;
  // The bytes that the open slots hold.
  uint64_t held_bytes_ = 0;
  std::set<SlotPtr> open_;
  // The requests whose responses must be written in order, and have not been written yet.
  std::list<SlotPtr> line_;
  // By model.
  std::map<std::string, std::weak_ptr<SendOrder>> orders_;
  // This is even, so it cannot collide with a sequence's channel, which is odd.
  const uint64_t channel_ = 2 * ++context_.streams_opened;
  LockStep lock_step_{loop_};
  bool receiving_ = false;
  bool client_finished_ = false;
};

}  // namespace

void ServeInferStream(InferenceContext& context, const GrpcCallPtr& call) {
  std::make_shared<InferStream>(context, call)->Start();
}

}  // namespace tensorlease::daemon
