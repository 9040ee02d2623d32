// Sends the batches of a split request, and joins their replies.
#include <absl/strings/str_join.h>

#include <algorithm>
#include <deque>

#include "api/native/split.h"
#include "base/text.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

Failure CannotJoin(const std::string& output, const std::string& cause) {
  return FailTensor(v1::REASON_TENSOR_MISMATCH, output,
                    "the request cannot be split, since output {} {}", Quoted(output), cause);
}

// Checks that an output has as many rows as its batch, and rows like those of the first batch.
Result<> CheckRows(const v1::Tensor& output, const v1::Tensor& first,
                   const v1::InferRequest& batch) {
  const Shape shape = ShapeOf(output);
  const int64_t rows = batch.inputs(0).shape(0);
  if (shape.empty() || shape.front() != rows) {
    return CannotJoin(output.name(),
                      fmt::format("has shape {} for {} rows: its first dimension is not the batch",
                                  FormatShape(shape), rows));
  }
  if (output.datatype() != first.datatype() ||
      !std::ranges::equal(shape.subspan(1), ShapeOf(first).subspan(1))) {
    return CannotJoin(output.name(), fmt::format("has shape {} in one batch and {} in another",
                                                 FormatShape(ShapeOf(first)), FormatShape(shape)));
  }
  const v1::RequestedOutput& asked = Requested(batch, output.name());
  if (asked.has_slice() && FixedByteSize(output.datatype(), shape) != asked.slice().byte_size()) {
    return CannotJoin(output.name(), fmt::format("has shape {}, which its model does not declare",
                                                 FormatShape(shape)));
  }
  return {};
}

class SplitCall : public std::enable_shared_from_this<SplitCall> {
 public:
  SplitCall(ApiContext& context, Request& request, const Split& split, Submission whole,
            Function<void(TritonReply)> done)
      : context_(context),
        request_(request),
        split_(split),
        whole_(std::move(whole)),
        done_(std::move(done)) {}

  void SendMore() {
    while (sent_ < split_.Batches() && open_.size() < split_.AtOnce() && !error_ &&
           !request_.IsAnswered()) {
      Batch& batch = open_.emplace_back(Batch{.request = split_.Batch(whole_.request, sent_++)});
      const Submission submission = {.request = batch.request,
                                     .dispatch = whole_.dispatch,
                                     .headers = whole_.headers,
                                     .needs_grpc = whole_.needs_grpc};
      auto on_reply = [self = shared_from_this(), &batch](TritonReply reply) {
        batch.reply = std::move(reply.response);
        batch.cancel = nullptr;
        self->request_.OnProgress();
        self->JoinInOrder();
      };
      batch.cancel = context_.triton.Submit(submission, {.done = std::move(on_reply)});
    }
  }

  void Cancel() {
    for (Batch& batch : open_) {
      if (batch.cancel) {
        std::exchange(batch.cancel, nullptr)();
      }
    }
  }

 private:
  struct Batch {
    v1::InferRequest request;
    Task cancel;
    std::optional<Result<v1::InferResponse>> reply;
  };

  void JoinInOrder() {
    for (; !open_.empty() && open_.front().reply; open_.pop_front()) {
      Result<v1::InferResponse>& reply = open_.front().reply.value();
      if (!reply) {
        NoteFailure(std::move(reply.error()), open_.front().request);
        continue;
      }
      any_ran_ = true;
      if (!error_) {
        Join(*reply, open_.front().request).map_error([this](Error error) {
          error_ = std::move(error);
        });
      }
    }
    SendMore();
    if (open_.empty()) {
      Finish();
    }
  }

  void NoteFailure(Error error, const v1::InferRequest& batch) {
    any_ran_ |= error.outcome() == v1::OUTCOME_RAN;
    any_unknown_ |= error.outcome() == v1::OUTCOME_UNKNOWN;
    all_settled_ &= error.settled();
    error.set_needed_byte_size(Multiply(error.needed_byte_size(), split_.Rows()) /
                               batch.inputs(0).shape(0));
    error_ = error_.value_or(std::move(error));
  }

  Result<> Join(v1::InferResponse& response, const v1::InferRequest& batch) {
    inline_bytes_ += InlineBytes(response.outputs());
    if (inline_bytes_ > kMaxUpstreamBytes) {
      return Fail(v1::REASON_LIMIT_EXCEEDED,
                  "the outputs of open size take more than {}: send fewer rows",
                  FormatBytes(kMaxUpstreamBytes));
    }
    std::map<std::string, v1::Tensor*> outputs;
    for (v1::Tensor& output : *response.mutable_outputs()) {
      outputs.emplace(output.name(), &output);
      chunks_[output.name()].push_back(std::exchange(*output.mutable_data(), {}));
    }
    if (!first_) {
      first_ = response;
    }
    if (response.version() != first_->version()) {
      return Fail(v1::REASON_MODEL_UNAVAILABLE,
                  "the model went from version {} to {} between two batches", first_->version(),
                  response.version());
    }
    for (const v1::Tensor& first : first_->outputs()) {
      const auto output = outputs.extract(first.name());
      RETURN_IF_ERROR(output ? CheckRows(*output.mapped(), first, batch)
                             : CannotJoin(first.name(), "is missing from some batches"));
    }
    return outputs.empty() ? Result<>()
                           : CannotJoin(outputs.begin()->first, "is missing from some batches");
  }

  void Finish() {
    if (!error_ && sent_ == split_.Batches()) {
      context_.loop.OffloadIfLarge(
          inline_bytes_, [self = shared_from_this()] { return self->TakeJoined(); },
          std::exchange(done_, nullptr));
      return;
    }
    Error error = error_.value_or(MakeError(v1::REASON_CANCELLED, "the caller gave up"));
    const v1::Outcome known = any_ran_ ? v1::OUTCOME_RAN : v1::OUTCOME_NOT_RUN;
    error.set_outcome(any_unknown_ ? v1::OUTCOME_UNKNOWN : known);
    error.set_settled(all_settled_);
    // On REGISTRATION_FAILED the broker would resend every batch, including those that ran.
    if (error.reason() == v1::REASON_REGISTRATION_FAILED &&
        (any_ran_ || any_unknown_ || !all_settled_)) {
      error.set_reason(v1::REASON_UPSTREAM_UNAVAILABLE);
    }
    std::exchange(done_, nullptr)({.response = Failure(std::move(error))});
  }

  TritonReply TakeJoined() {
    v1::InferResponse& response = first_.value();
    for (v1::Tensor& output : *response.mutable_outputs()) {
      output.set_shape(0, split_.Rows());
      output.set_data(absl::StrJoin(std::exchange(chunks_[output.name()], {}), ""));
    }
    return {.response = std::move(response)};
  }

  ApiContext& context_;
  Request& request_;
  const Split& split_;
  const Submission whole_;
  Function<void(TritonReply)> done_;

  int64_t sent_ = 0;
  // The batches whose replies have not been joined yet, in order.
  std::deque<Batch> open_;
  // The first reply without its data. `chunks_` has the data of all replies, by output.
  std::optional<v1::InferResponse> first_;
  std::map<std::string, std::vector<std::string>> chunks_;
  uint64_t inline_bytes_ = 0;

  std::optional<Error> error_;
  bool any_ran_ = false;
  bool any_unknown_ = false;
  bool all_settled_ = true;
};

}  // namespace

Task SendInBatches(ApiContext& context, Request& request, const Split& split, Submission whole,
                   Function<void(TritonReply)> done) {
  const auto call =
      std::make_shared<SplitCall>(context, request, split, std::move(whole), std::move(done));
  call->SendMore();
  return [weak = std::weak_ptr(call)] {
    if (const std::shared_ptr<SplitCall> open = weak.lock()) {
      open->Cancel();
    }
  };
}

}  // namespace tensorlease::daemon
