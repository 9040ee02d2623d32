#include "api/native/split.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <deque>

#include "api/checks.h"
#include "base/text.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

v1::Slice Within(const v1::Slice& slice, ByteRange range) {
  return SliceOf(slice.lease_id(), {slice.offset() + range.offset, range.size});
}

// Describes the batch of a tensor that starts at this row. It has no contents.
v1::Tensor BatchOf(const v1::Tensor& whole, const Model& model, int64_t first_row) {
  v1::Tensor tensor;
  tensor.set_name(whole.name());
  tensor.set_datatype(whole.datatype());
  *tensor.mutable_shape() = whole.shape();
  tensor.set_shape(0, std::min<int64_t>(model.info.max_batch_size(), whole.shape(0) - first_row));
  return tensor;
}

// Builds the response to a request with no rows.
v1::InferResponse EmptyResponse(const v1::InferRequest& request, const Model& model) {
  v1::InferResponse response;
  response.set_model(model.info.name());
  response.set_version(request.version());
  for (const v1::TensorSpec& spec : model.info.outputs()) {
    if (!IsWanted(request, spec.name())) {
      continue;
    }
    v1::Tensor& output = *response.add_outputs();
    output.set_name(spec.name());
    output.set_data("");
    if (const auto classes = Requested(request, spec.name()).classification(); classes > 0) {
      output.set_datatype(v1::DATA_TYPE_BYTES);
      output.add_shape(0);
      output.add_shape(classes);
    } else {
      output.set_datatype(spec.datatype());
      // Every open dimension becomes 0, including the batch dimension.
      for (const int64_t dimension : spec.shape()) {
        output.add_shape(std::max<int64_t>(dimension, 0));
      }
    }
  }
  return response;
}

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
  SplitCall(ApiContext& context, Request& request, const Model& model, const StringOffsets& offsets,
            Submission whole, Function<void(TritonReply)> done)
      : context_(context),
        request_(request),
        model_(model),
        offsets_(offsets),
        whole_(std::move(whole)),
        done_(std::move(done)) {}

  void SendMore() {
    while (rows_sent_ < rows_ && open_.size() < at_once_ && !error_ && !request_.IsAnswered()) {
      Batch& batch = open_.emplace_back(Batch{.request = NextBatch()});
      rows_sent_ += batch.request.inputs(0).shape(0);
      const Submission submission = {.request = batch.request,
                                     .dispatch = whole_.dispatch,
                                     .headers = whole_.headers,
                                     .needs_grpc = whole_.needs_grpc};
      auto on_reply = [self = shared_from_this(), &batch](TritonReply reply) {
        batch.reply = std::move(reply.response);
        batch.cancel = nullptr;
        self->request_.NoteProgress();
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

  v1::InferRequest NextBatch() const {
    const v1::InferRequest& whole = whole_.request;
    const int64_t batch_size = model_.info.max_batch_size();
    const auto share_of = [&](uint64_t bytes) {
      const uint64_t row_bytes = bytes / rows_;
      return ByteRange{rows_sent_ * row_bytes,
                       std::min(batch_size, rows_ - rows_sent_) * row_bytes};
    };
    v1::InferRequest batch;
    batch.set_model(whole.model());
    batch.set_version(whole.version());
    batch.set_id(whole.id());
    batch.set_priority(whole.priority());
    batch.set_queue_timeout_us(whole.queue_timeout_us());
    *batch.mutable_parameters() = whole.parameters();
    for (const v1::Tensor& input : whole.inputs()) {
      ByteRange range = share_of(BytesOf(input));
      if (const auto strings = offsets_.find(input.name()); strings != offsets_.end()) {
        const auto start = strings->second.begin() + (rows_sent_ / batch_size);
        range = {.offset = start[0], .size = start[1] - start[0]};
      }
      v1::Tensor& tensor = *batch.add_inputs() = BatchOf(input, model_, rows_sent_);
      if (input.has_slice()) {
        *tensor.mutable_slice() = Within(input.slice(), range);
      } else {
        tensor.set_data(input.data().substr(range.offset, range.size));
      }
    }
    *batch.mutable_outputs() = whole.outputs();
    for (v1::RequestedOutput& output : *batch.mutable_outputs()) {
      if (output.has_slice()) {
        *output.mutable_slice() = Within(output.slice(), share_of(output.slice().byte_size()));
      }
    }
    return batch;
  }

  void JoinInOrder() {
    for (; !open_.empty() && open_.front().reply; open_.pop_front()) {
      Result<v1::InferResponse>& reply = open_.front().reply.value();
      const v1::InferRequest& batch = open_.front().request;
      any_ran_ |= reply || reply.error().outcome() == v1::OUTCOME_RAN;
      any_unknown_ |= !reply && reply.error().outcome() == v1::OUTCOME_UNKNOWN;
      all_settled_ &= reply || reply.error().settled();
      if (error_) {
        continue;
      }
      if (!reply) {
        error_ = reply.error();
        error_->set_needed_byte_size(Multiply(error_->needed_byte_size(), rows_) /
                                     batch.inputs(0).shape(0));
      } else if (const Result<> joined = Join(*reply, batch); !joined) {
        error_ = joined.error();
      }
    }
    SendMore();
    if (open_.empty()) {
      Finish();
    }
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
    if (!error_ && rows_sent_ == rows_) {
      context_.loop.OffloadIfLarge(inline_bytes_,
                                   std::bind_front(&SplitCall::TakeJoined, shared_from_this()),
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
      output.set_shape(0, rows_);
      output.set_data(absl::StrJoin(std::exchange(chunks_[output.name()], {}), ""));
    }
    return {.response = std::move(response)};
  }

  ApiContext& context_;
  Request& request_;
  const Model& model_;
  const StringOffsets& offsets_;
  const Submission whole_;
  Function<void(TritonReply)> done_;
  const int64_t rows_ = whole_.request.inputs(0).shape(0);
  // A split request counts once towards the operator's cap, so then send one batch at a time.
  const size_t at_once_ =
      SettingsFor(context_.config, whole_.request.model()).max_in_flight ? 1 : kMostBatchesAtOnce;

  int64_t rows_sent_ = 0;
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

Result<> FindBatches(const v1::Tensor& input, const Model& model, const Pins& pins,
                     StringOffsets& offsets) {
  std::vector<uint64_t>& starts = offsets[input.name()] = {0};
  for (int64_t row = 0; row < input.shape(0); row += model.info.max_batch_size()) {
    const uint64_t start = starts.back();
    v1::Tensor rest = BatchOf(input, model, row);
    *rest.mutable_slice() = Within(input.slice(), {start, BytesOf(input) - start});
    ASSIGN_OR_RETURN(size,
                     input.has_slice()
                         ? MeasureStrings(rest, PinOf(pins, input.slice()).Bytes())
                         : MeasureStrings(rest, std::string_view(input.data()).substr(start)));
    starts.push_back(start + size);
  }
  return {};
}

Task SendInBatches(ApiContext& context, Request& request, const Model& model,
                   const StringOffsets& offsets, Submission whole,
                   Function<void(TritonReply)> done) {
  if (whole.request.inputs(0).shape(0) == 0) {
    context.loop.Soon(
        std::bind_front(std::move(done), TritonReply{EmptyResponse(whole.request, model)}));
    return nullptr;
  }
  const auto call = std::make_shared<SplitCall>(context, request, model, offsets, std::move(whole),
                                                std::move(done));
  call->SendMore();
  return IfAlive(std::weak_ptr(call), &SplitCall::Cancel);
}

}  // namespace tensorlease::daemon
