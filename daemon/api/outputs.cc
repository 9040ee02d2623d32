#include "api/outputs.h"

#include <algorithm>

#include "api/checks.h"
#include "broker/api_limits.h"
#include "broker/arithmetic.h"
#include "upstream/submission.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {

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
    input_bytes = Add(input_bytes, BytesOf(input));
  }
  plan.reply_bytes = plan.reply_size_is_open ? std::max({total, input_bytes, kForOpenSize}) : total;
}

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

Placing::Placing(v1::InferRequest& request, const Model& model, const Declarations& declarations,
                 const Pins& pins)
    : room_(request.output_room()) {
  // A larger output is too costly to fetch inline, so trust its declared size from the start.
  constexpr uint64_t kMostBytesOnTrial = uint64_t{64} << 20;
  if (request.has_output_room() && !PinOf(pins, room_).In().OnHost()) {
    alignment_ = kDeviceAlignment;
  }
  if (request.has_output_room() && request.outputs().empty()) {
    for (const v1::TensorSpec& spec : model.info.outputs()) {
      request.add_outputs()->set_name(spec.name());
    }
  }
  for (v1::RequestedOutput& output : *request.mutable_outputs()) {
    // Only a layout sets the revision, so it shows that the slice was sized from the declaration.
    const bool is_laid_out = output.has_slice() && request.model_revision() != 0;
    // Splitting needs the declared size to compute each batch's offset.
    const bool is_cut_up = output.has_slice() && IsSplit(request, model);
    const bool wants_room =
        !output.has_slice() && output.classification() == 0 && request.has_output_room();
    const std::optional<bool> was_kept = declarations.WasKept(model, output.name());
    if (!wants_room && !is_cut_up && (!is_laid_out || was_kept == true)) {
      continue;
    }
    const auto declared =
        DeclaredByteSize(request, model, *model.FindOutput(output.name()).value());
    const bool is_trusted = declared && was_kept.value_or(*declared > kMostBytesOnTrial);
    if (is_cut_up && is_trusted && *declared <= output.slice().byte_size()) {
      output.mutable_slice()->set_byte_size(*declared);
    } else if (is_cut_up || (is_laid_out && declared && !is_trusted)) {
      withheld_.emplace(output.name(), output.slice());
      output.clear_slice();
    } else if (const auto slice = wants_room && is_trusted ? TakeRoom(*declared) : std::nullopt) {
      in_room_.insert(output.name());
      *output.mutable_slice() = *slice;
    }
  }
}

std::optional<v1::Slice> Placing::TakeRoom(uint64_t bytes) {
  const uint64_t end = room_.offset() + room_.byte_size();
  const ByteRange taken = {.offset = RoundUp(room_.offset(), alignment_), .size = bytes};
  if (bytes == 0 || taken.End() > end) {
    return std::nullopt;
  }
  room_ = SliceOf(room_.lease_id(), {taken.End(), end - taken.End()});
  return SliceOf(room_.lease_id(), taken);
}

std::optional<v1::Slice> Placing::Place(const v1::Tensor& output) {
  const auto withheld = withheld_.find(output.name());
  const bool fits =
      withheld != withheld_.end() && output.data().size() <= withheld->second.byte_size();
  return fits ? withheld->second : TakeRoom(output.data().size());
}

uint64_t Placing::RoomWanted(const v1::InferRequest& request,
                             const v1::InferResponse& response) const {
  uint64_t total = 0;
  for (const v1::Tensor& output : response.outputs()) {
    const std::string& name = output.name();
    if (in_room_.contains(name) ||
        (!withheld_.contains(name) && !Requested(request, name).has_slice())) {
      // Round each size up, since the outputs may be placed in another order next time.
      total += RoundUp(BytesOf(output), alignment_);
    }
  }
  return total;
}

Result<> BindOutput(const v1::Slice& slice, v1::Tensor& output) {
  const uint64_t size = FixedByteSize(output.datatype(), ShapeOf(output))
                            .value_or(std::max<uint64_t>(slice.byte_size(), output.data().size()));
  if (size > slice.byte_size()) {
    return OutputTooSmall(output.name(), size, slice.byte_size());
  }
  if (!output.data().empty()) {
    return OutputMisplaced(output.name());
  }
  *output.mutable_slice() = SliceOf(slice.lease_id(), {slice.offset(), size});
  return {};
}

void SortOutputs(const v1::InferRequest& request, const Model& model, v1::InferResponse& response) {
  const auto sort_like = [&outputs = *response.mutable_outputs()](const auto& order) {
    const auto place_of = [&](const v1::Tensor* output) {
      return std::ranges::find_if(order,
                                  [&](const auto& it) { return it.name() == output->name(); });
    };
    std::sort(
        outputs.pointer_begin(), outputs.pointer_end(),
        [&](const auto* left, const auto* right) { return place_of(left) < place_of(right); });
  };
  request.outputs().empty() ? sort_like(model.info.outputs()) : sort_like(request.outputs());
}

}  // namespace tensorlease::daemon
