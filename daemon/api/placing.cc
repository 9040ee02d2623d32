#include "api/placing.h"

#include <algorithm>

#include "api/native/split.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

// A larger output is too costly to fetch inline, so trust its declared size from the start.
constexpr uint64_t kMostBytesOnTrial = uint64_t{64} << 20;

auto IndexOf(const auto& tensors, const std::string& name) {
  const auto named = [&](const auto& tensor) { return tensor.name() == name; };
  return std::ranges::find_if(tensors, named) - tensors.begin();
}

}  // namespace

void Placing::Plan(v1::InferRequest& request, const Model& model, const Declarations& declarations,
                   const Pins& pins) {
  if (request.has_output_room()) {
    room_ = request.output_room();
    alignment_ = PinOf(pins, room_).In().OnHost() ? kHostAlignment : kDeviceAlignment;
  }
  if (request.has_output_room() && request.outputs().empty()) {
    for (const v1::TensorSpec& spec : model.info.outputs()) {
      request.add_outputs()->set_name(spec.name());
    }
  }
  // Splitting needs the declared size to compute each batch's offset.
  const bool is_split = Split::IsNeeded(request, model);
  for (v1::RequestedOutput& output : *request.mutable_outputs()) {
    // Only a layout sets the revision, so it shows that the slice was sized from the declaration.
    const bool is_laid_out = output.has_slice() && request.model_revision() != 0;
    const bool is_cut_up = output.has_slice() && is_split;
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
  const uint64_t offset = RoundUp(room_.offset(), alignment_);
  if (bytes == 0 || Add(offset, bytes) > end) {
    return std::nullopt;
  }
  v1::Slice slice = room_;
  slice.set_offset(offset);
  slice.set_byte_size(bytes);
  room_.set_offset(offset + bytes);
  room_.set_byte_size(end - room_.offset());
  return slice;
}

std::vector<Placing::Move> Placing::Place(const v1::InferRequest& request, const Model& model,
                                          Declarations& declarations, v1::InferResponse& response) {
  std::vector<Move> moves;
  for (v1::Tensor& output : *response.mutable_outputs()) {
    if (output.has_slice()) {
      continue;
    }
    const uint64_t size = output.data().size();
    declarations.NoteInline(request, model, output);
    const auto withheld = withheld_.find(output.name());
    if (withheld != withheld_.end() && size <= withheld->second.byte_size()) {
      moves.push_back({.output = &output, .slice = withheld->second});
      moves.back().slice.set_byte_size(size);
    } else if (const std::optional<v1::Slice> slice = TakeRoom(size)) {
      moves.push_back({.output = &output, .slice = *slice});
    }
  }
  return moves;
}

uint64_t Placing::RoomWanted(const v1::InferRequest& request,
                             const v1::InferResponse& response) const {
  uint64_t total = 0;
  for (const v1::Tensor& output : response.outputs()) {
    const std::string& name = output.name();
    if (in_room_.contains(name) ||
        (!withheld_.contains(name) && !Requested(request, name).has_slice())) {
      // Round each size up, since the outputs may be placed in another order next time.
      total += RoundUp(output.slice().byte_size() + output.data().size(), alignment_);
    }
  }
  return total;
}

void SortOutputs(const v1::InferRequest& request, const Model& model, v1::InferResponse& response) {
  auto& outputs = *response.mutable_outputs();
  if (outputs.size() < 2) {
    return;
  }
  const auto rank = [&](const v1::Tensor* output) {
    return request.outputs().empty() ? IndexOf(model.info.outputs(), output->name())
                                     : IndexOf(request.outputs(), output->name());
  };
  std::sort(
      outputs.pointer_begin(), outputs.pointer_end(),
      [&](const v1::Tensor* left, const v1::Tensor* right) { return rank(left) < rank(right); });
}

}  // namespace tensorlease::daemon
