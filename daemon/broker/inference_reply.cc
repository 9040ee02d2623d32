// A request's way back: from the upstream's reply, or its failure, to the caller's answer.
#include "broker/api_limits.h"
#include "broker/countdown.h"
#include "broker/inference.h"
#include "broker/outputs.h"
#include "broker/tensor_size.h"

namespace tensorlease::daemon {
namespace {

// The upstream has found a fault that our checks would have, had they known the model as it is now.
bool SuggestsReload(const Error& error) {
  return error.reason() == v1::REASON_TENSOR_UNKNOWN ||
         error.reason() == v1::REASON_TENSOR_MISMATCH ||
         error.reason() == v1::REASON_MODEL_DECOUPLED;
}

}  // namespace

void Inference::OnPart(v1::InferResponse response, Task more) {
  outcome_ = v1::OUTCOME_RAN;
  if (reply_slot_) {
    reply_slot_->NoteReply(InlineBytes(response.outputs()));
  }
  if (IsAnswered() || !copying_ || !copying_->HasAnOutputOf(request_)) {
    PassOn(std::move(response), std::move(more));
    return;
  }
  // The upstream cannot finish, and so the request cannot settle, unless it is cancelled.
  auto on_copied = [self = shared_from_this(), cancel = std::exchange(cancel_upstream_, nullptr),
                    more = std::move(more)](const Result<>& copied) mutable {
    self->cancel_upstream_ = std::move(cancel);
    if (!copied || self->IsAnswered()) {
      self->Abandon(copied ? Error() : copied.error());
    }
    self->PassOn(std::move(self->response_), std::move(more));
  };
  response_ = std::move(response);
  copying_->Workers().Offload([this] { return copying_->CopyOut(request_, response_); },
                              std::move(on_copied));
}

void Inference::PassOn(v1::InferResponse response, Task more) {
  if (IsAnswered()) {
    more();
    return;
  }
  if (!response.version().empty()) {
    request_.set_version(response.version());
  }
  if (relay_ == nullptr) {
    SortOutputs(request_, *model_, response);
  }
  response.set_id(request_.id());
  answer_.part(std::move(response), [weak = weak_from_this(), more = std::move(more)]() mutable {
    const std::shared_ptr<Inference> self = weak.lock();
    self != nullptr && self->reply_slot_ ? self->reply_slot_->Renew(std::move(more)) : more();
  });
  if (reply_slot_) {
    reply_slot_->Pause();
  }
}

void Inference::OnReply(Result<v1::InferResponse>&& reply) {
  cancel_upstream_ = nullptr;
  upstream_time_ = context_.scheduler.Now() - sent_;
  if (!reply && !conforms_ && reply.error().reason() == v1::REASON_UPSTREAM_REJECTED) {
    reply.error().set_outcome(v1::OUTCOME_NOT_RUN);
  }
  if (turn_ != nullptr) {
    if (reply && !reply->version().empty()) {
      request_.set_version(reply->version());
    }
    turn_->Record(request_, *model_, reply);
  }
  if (!reply) {
    OnFailure(std::move(reply.error()));
    return;
  }
  in_use_ = false;
  outcome_ = v1::OUTCOME_RAN;
  if (const auto ticket = std::move(ticket_)) {
    ticket->NoteReply();
  }
  response_ = std::move(*reply);
  if (reply_slot_) {
    reply_slot_->NoteReply(InlineBytes(response_.outputs()));
  }
  if (model_->IsEnsemble()) {
    context_.regions.Kept().NoteSuccess(model_->info.name(), sent_);
  }
  if (response_.id() != request_.id()) {
    response_.set_id(request_.id());
  }
  if (relay_ == nullptr) {
    SortOutputs(request_, *model_, response_);
  }
  Continue({}, copying_ ? &Inference::CopyOut : &Inference::Bind);
}

void Inference::CopyOut() {
  Offload(
      copying_->Workers(), [this] { return copying_->CopyOut(request_, response_); },
      &Inference::Bind);
}

void Inference::Bind() {
  Continue(BindOutputs(request_, response_),
           relay_ != nullptr ? &Inference::Complete : &Inference::MeasureOutputs);
}

void Inference::OnFailure(Error error) {
  if (outcome_ != v1::OUTCOME_RAN) {
    outcome_ = error.outcome();
  }
  if (error.reason() == v1::REASON_REGISTRATION_FAILED && !region_names_.empty()) {
    // The upstream lost a region before we noticed. The request provably never ran.
    in_use_ = false;
    upstream_time_.reset();
    FenceRegions([] {});
    const Failure again =
        Fail(v1::REASON_UPSTREAM_UNAVAILABLE, "Triton lost the request's regions twice in a row");
    Continue(std::exchange(resent_, true) ? again : Result<>(), &Inference::AwaitRegions);
    return;
  }
  Count(/*failed=*/true);
  ticket_.reset();
  KeepRegionsForOtherSteps(error);
  in_use_ = !error.settled() && !region_names_.empty();
  if (in_use_) {
    turn_.reset();
    FenceRegions([self = shared_from_this()] { self->OnFenced(); });
  } else if (SuggestsReload(error) && !IsAnswered() && relay_ == nullptr) {
    // Our own check can say what changed, and so whether the client must lay the model out anew.
    CheckAfresh([self = shared_from_this(), error](const Result<>& checked) {
      self->Abandon(checked ? error : checked.error());
    });
    return;
  }
  Abandon(std::move(error));
}

void Inference::KeepRegionsForOtherSteps(const Error& error) {
  // Steps that follow each other have ended when one fails, unless that is an ensemble itself.
  constexpr std::string_view kPrefix = "in ensemble '";
  const std::string& text = error.upstream_message();
  const bool has_other_steps =
      model_->has_parallel_steps || text.find(kPrefix) != text.rfind(kPrefix);
  if (!has_other_steps || outcome_ == v1::OUTCOME_NOT_RUN ||
      !context_.upstream.EnsemblesFailEarly()) {
    return;
  }
  for (const Pin& pin : pins_) {
    const auto name = region_names_.find(pin.In().Id());
    if (!pin.Writes() && name != region_names_.end()) {
      pin.In().KeepRegistered(name->second, model_->info.name());
    }
  }
}

void Inference::FenceRegions(Task fenced) {
  const auto one_fenced = Countdown(pins_.size(), std::move(fenced));
  for (const Pin& pin : pins_) {
    const auto name = region_names_.find(pin.In().Id());
    // A late read harms no one, and unregistering what an ensemble reads may crash the upstream.
    const bool may_stay =
        !pin.Writes() && pin.In().MustStayRegistered() && outcome_ != v1::OUTCOME_NOT_RUN;
    if (name != region_names_.end() && !may_stay) {
      pin.In().Fence(name->second, one_fenced);
    } else {
      context_.scheduler.Soon(one_fenced);
    }
  }
}

void Inference::OnFenced() {
  if (std::ranges::any_of(pins_, &Pin::Writes)) {
    context_.upstream.ConfirmFence(sent_, [self = shared_from_this()] { self->Settle(); });
  } else {
    Settle();
  }
}

void Inference::Count(bool failed) {
  const std::optional<Duration> upstream = std::exchange(upstream_time_, std::nullopt);
  // Names that are no model's would fill the table.
  if (upstream && !model_->info.name().empty()) {
    const TimePoint now = context_.scheduler.Now();
    const auto in_all = now - arrived_;
    context_.stats.Add(model_->info.name(),
                       {.in_daemon = in_all - *upstream, .upstream = *upstream, .failed = failed},
                       now);
  }
}

void Inference::MeasureOutputs() {
  const auto wanted = [](const v1::Tensor& output) {
    return output.datatype() == v1::DATA_TYPE_BYTES;
  };
  Inspect(*response_.mutable_outputs(), wanted, &Inference::Spill);
}

void Inference::Spill() {
  if (session_ == nullptr || streaming_) {
    Complete();
    return;
  }
  in_use_ = true;
  const uint64_t limit =
      request_.has_inline_limit() ? request_.inline_limit() : kDefaultInlineLimit;
  SpillOutputs(context_.lessor, session_, limit, response_,
               [self = shared_from_this()] { self->Complete(); });
}

void Inference::Complete() {
  if (IsAnswered()) {
    // Only a spill or a copy can outlast the caller, and both need a session.
    TakeBack(*session_, response_.leases());
  } else {
    for (const v1::LeaseInfo& lease : response_.leases()) {
      session_->FindLease(lease.id()).map([this](const auto& made) {
        made->SetMadeFor(request_.number());
      });
    }
    if (streaming_ && !GoesAsStream()) {
      answer_.part(std::exchange(response_, {}), [] {});
    }
    std::exchange(answer_, {}).done(std::move(response_));
  }
  Settle();
}

}  // namespace tensorlease::daemon
