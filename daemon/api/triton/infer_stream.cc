#include "api/triton/infer_stream.h"

#include <list>
#include <map>
#include <set>

#include "api/triton/translation.h"
#include "broker/api_limits.h"
#include "upstream/grpc_wire.h"

namespace tensorlease::daemon {
namespace {

using inference::ModelStreamInferResponse;

class InferStream : public std::enable_shared_from_this<InferStream> {
 public:
  InferStream(Loop& loop, Broker& broker, DuplexCallPtr call)
      : loop_(loop),
        broker_(broker),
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
    std::weak_ptr<Inference> inference;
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
    const bool has_room = open_.size() < kMaxOpenCalls && held_bytes_ < kMaxConnectionBytes;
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

  void OnParsed(InTritonsTerms<Relay> parsed) {
    receiving_ = false;
    if (!parsed) {
      EndWith(parsed.error());
    } else if (!call_->IsOver()) {
      const auto slot = std::make_shared<Slot>(Slot{.id = parsed->request.id()});
      open_.insert(slot);
      line_.push_back(slot);
      if (Hold(*slot, kCallBytes + parsed->bytes)) {
        Submit(std::move(*parsed), slot);
      }
      Proceed();
    }
  }

  void Submit(Relay relay, const SlotPtr& slot) {
    InTritonsTerms<Translation> translated =
        TranslateForCaller(loop_, broker_, *call_, std::move(relay));
    if (!translated) {
      RecordFailure(*slot, translated.error());
      Conclude(slot);
      return;
    }
    const std::shared_ptr<Asked> asked = translated->asked;
    asked->relay.on_stream = [self = shared_from_this(), slot] { self->LeaveLine(slot); };
    Answer answer = {.part = std::bind_front(&InferStream::OnPart, shared_from_this(), slot, asked),
                     .done = std::bind_front(&InferStream::OnDone, shared_from_this(), slot, asked),
                     .pacer = call_->From().replies};
    std::erase_if(latest_, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<Inference>& latest = latest_[translated->request.model()];
    slot->inference = broker_.Infer(call_->Who(), std::move(translated->request), std::move(answer),
                                    {.relay = RelayOf(asked), .after = latest});
    if (!slot->answered) {
      latest = slot->inference;
    }
  }

  void LeaveLine(const SlotPtr& slot) {
    slot->keeps_order = false;
    line_.remove(slot);
    WriteInOrder();
  }

  void OnPart(const SlotPtr& slot, const std::shared_ptr<Asked>& asked, v1::InferResponse response,
              Task more) {
    ModelStreamInferResponse message = TranslateBack(std::move(response), *asked);
    if (slot->keeps_order) {
      AddFinalFlag(message, true);
      Hold(*slot, message.ByteSizeLong());
      slot->last_message = std::move(message);
    } else if (errors_end_it_ && !message.error_message().empty()) {
      // On a stream, Triton gave it no code.
      EndWith({.code = GrpcStatus::kInternal, .text = message.error_message()});
    } else {
      call_->Send(std::move(message), std::move(more));
    }
  }

  void OnDone(const SlotPtr& slot, const std::shared_ptr<Asked>& asked,
              const Result<v1::InferResponse>& ended) {
    if (!ended && !asked->relay.error_was_passed_on) {
      const GrpcStatus status = InferenceStatus(ended.error(), *asked);
      RecordFailure(*slot, status);
      if (ended.error().outcome() != v1::OUTCOME_NOT_RUN) {
        slot->failure = status;
        slot->last_message->mutable_infer_response()->set_model_name(
            asked->relay.request.model_name());
        AddFinalFlag(*slot->last_message, true);
      }
    }
    Conclude(slot);
  }

  static void RecordFailure(Slot& slot, const GrpcStatus& status) {
    slot.last_message.emplace().set_error_message(status.text);
    slot.last_message->mutable_infer_response()->set_id(slot.id);
  }

  void Conclude(const SlotPtr& slot) {
    slot->answered = true;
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
    // The stream's status is for its deadline or cancellation to set, and not for a request.
    call_->Fail(cause);
    for (const SlotPtr& slot : std::exchange(open_, {})) {
      if (const std::shared_ptr<Inference> inference = slot->inference.lock()) {
        inference->Abandon(cause, stop_models);
      }
    }
  }

  Loop& loop_;
  Broker& broker_;
  DuplexCallPtr call_;
  const bool errors_end_it_;
  // Of the open slots.
  uint64_t held_bytes_ = 0;
  std::set<SlotPtr> open_;
  // Those that keep their order, and have yet to be written.
  std::list<SlotPtr> line_;
  // By model.
  std::map<std::string, std::weak_ptr<Inference>> latest_;
  bool receiving_ = false;
  bool client_finished_ = false;
};

}  // namespace

void ServeInferStream(Loop& loop, Broker& broker, const DuplexCallPtr& call) {
  std::make_shared<InferStream>(loop, broker, call)->Start();
}

}  // namespace tensorlease::daemon
