#include "api/outputs.h"

#include <algorithm>

#include "broker/api_limits.h"
#include "broker/arithmetic.h"
#include "upstream/submission.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {

std::optional<bool> Declarations::WasKept(const Model& model, const std::string& output) const {
  const auto record = by_model_.find(model.info.name());
  if (record == by_model_.end() || record->second.revision != model.info.revision()) {
    return std::nullopt;
  }
  const auto kept = record->second.kept.find(output);
  return kept != record->second.kept.end() ? std::optional(kept->second) : std::nullopt;
}

void Declarations::Note(const Model& model, const std::string& output, bool kept) {
  Record& record = by_model_[model.info.name()];
  if (record.revision != model.info.revision()) {
    record = {.revision = model.info.revision()};
  }
  record.kept.try_emplace(output, true).first->second &= kept;
}

void Declarations::NoteInline(const v1::InferRequest& request, const Model& model,
                              const v1::Tensor& output) {
  const auto spec = model.FindOutput(output.name());
  if (spec && (*spec)->datatype() == output.datatype()) {
    if (const auto declared = DeclaredByteSize(request, model, **spec)) {
      Note(model, output.name(), output.data().size() == *declared);
    }
  }
}

std::optional<uint64_t> DeclaredByteSize(const v1::InferRequest& request, const Model& model,
                                         const v1::TensorSpec& output) {
  const auto batched = std::ranges::find_if(request.inputs(), [&](const v1::Tensor& input) {
    const auto spec = std::ranges::find(model.info.inputs(), input.name(), &v1::TensorSpec::name);
    return spec != model.info.inputs().end() && model.IsBatched(*spec) && !input.shape().empty();
  });
  const int64_t batch_size = batched != request.inputs().end() ? batched->shape(0) : 0;
  return FixedByteSize(output.datatype(), ShapeInBatch(model, output, batch_size));
}

void GuessReplySize(const v1::InferRequest& request, const Model& model, Plan& plan) {
  if (!request.outputs().empty() &&
      std::ranges::all_of(request.outputs(), &v1::RequestedOutput::has_slice)) {
    return;
  }
  // Without a better estimate, allow 512 streams or steps at once.
  constexpr uint64_t kForOpenSize = kMaxReplyBytes / 512;
  uint64_t total = 0;
  for (const v1::TensorSpec& spec : model.info.outputs()) {
    if (IsWanted(request, spec.name()) && !Requested(request, spec.name()).has_slice()) {
      const auto size = DeclaredByteSize(request, model, spec);
      total = Add(total, size.value_or(0));
      plan.reply_size_is_open |= !size;
    }
  }
  // An output of open size is often as large as the inputs.
  uint64_t input_bytes = 0;
  for (const v1::Tensor& input : request.inputs()) {
    input_bytes = Add(input_bytes, Add(input.slice().byte_size(), input.data().size()));
  }
  plan.reply_bytes = plan.reply_size_is_open ? std::max({total, input_bytes, kForOpenSize}) : total;
}

Result<> BindOutputs(const v1::InferRequest& request, v1::InferResponse& response) {
  for (v1::Tensor& output : *response.mutable_outputs()) {
    const v1::RequestedOutput& asked = Requested(request, output.name());
    if (!asked.has_slice()) {
      continue;
    }
    const uint64_t room = asked.slice().byte_size();
    const uint64_t size = FixedByteSize(output.datatype(), ShapeOf(output))
                              .value_or(std::max<uint64_t>(room, output.data().size()));
    if (size > room) {
      return OutputTooSmall(output.name(), size, room);
    }
    if (!output.data().empty()) {
      return OutputMisplaced(output.name());
    }
    *output.mutable_slice() = asked.slice();
    output.mutable_slice()->set_byte_size(size);
  }
  return {};
}

}  // namespace tensorlease::daemon
