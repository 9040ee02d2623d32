#include "api/native/layout.h"

#include <algorithm>
#include <map>

#include "api/checks.h"
#include "base/text.h"
#include "broker/arithmetic.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

class Planner {
 public:
  Planner(const v1::LayoutSpec& spec, const Model& model) : spec_(spec), model_(model) {}

  Result<v1::Layout> Plan() {
    RETURN_IF_ERROR(spec_.split() ? CheckMaySplit(model_) : Result<>());
    for (const v1::TensorBound& bound : spec_.tensors()) {
      RETURN_IF_ERROR(Match(bound));
    }
    for (const v1::TensorSpec& input : model_.info.inputs()) {
      if (!input.optional() || bounds_.contains(&input)) {
        RETURN_IF_ERROR(Place(input, /*is_output=*/false));
      }
    }
    for (const std::string& name : spec_.outputs()) {
      ASSIGN_OR_RETURN(output, model_.FindOutput(name));
      RETURN_IF_ERROR(Place(*output, /*is_output=*/true));
    }
    if (spec_.outputs().empty()) {
      for (const v1::TensorSpec& output : model_.info.outputs()) {
        RETURN_IF_ERROR(Place(output, /*is_output=*/true));
      }
    }
    if (layout_.parts().empty()) {
      PartFor(spec_.placement());
    }
    // A lease cannot be empty, so give every part a minimum size.
    for (v1::LayoutPart& part : *layout_.mutable_parts()) {
      part.set_byte_size(std::max(part.byte_size(), kHostAlignment));
    }
    layout_.set_model_revision(model_.info.revision());
    return std::move(layout_);
  }

 private:
  Result<> Match(const v1::TensorBound& bound) {
    const auto input = model_.FindInput(bound.name());
    const auto output = model_.FindOutput(bound.name());
    ASSIGN_OR_RETURN(tensor, bound.is_output() || (output && !input) ? output : input);
    if (!bounds_.emplace(tensor, bound).second) {
      return FailTensor(v1::REASON_INVALID_REQUEST, bound.name(),
                        "the layout names tensor {} twice", Quoted(bound.name()));
    }
    return bound.shape().empty() ? Result<>() : CheckShape(model_, *tensor, ShapeOf(bound), batch_);
  }

  Result<> Place(const v1::TensorSpec& tensor, bool is_output) {
    v1::LayoutTensor& placed = is_output ? *layout_.add_outputs() : *layout_.add_inputs();
    placed.set_name(tensor.name());
    placed.set_datatype(tensor.datatype());
    *placed.mutable_shape() = bounds_[&tensor].shape();
    if (placed.shape().empty()) {
      const bool has_one_row = model_.HasSequenceBatcher() || model_.info.max_batch_size() == 1;
      const auto shape = ShapeInBatch(model_, tensor, batch_.rows.value_or(has_one_row ? 1 : 0));
      placed.mutable_shape()->Assign(shape.begin(), shape.end());
    }
    if (!is_output && std::ranges::count(placed.shape(), -1) > 0) {
      return FailTensor(v1::REASON_TENSOR_MISMATCH, tensor.name(),
                        "input {} of model {} has the open shape {}: give the largest "
                        "shape that the layout must hold",
                        Quoted(tensor.name()), Quoted(model_.info.name()),
                        FormatShape(ShapeOf(placed)));
    }
    // Every response of a decoupled model would be written to the same place.
    return is_output && model_.info.decoupled() ? Result<>() : GiveRoom(tensor, placed);
  }

  Result<> GiveRoom(const v1::TensorSpec& tensor, v1::LayoutTensor& placed) {
    const v1::TensorBound& bound = bounds_[&tensor];
    const v1::Placement& placement = bound.has_placement() ? bound.placement() : spec_.placement();
    // TensorRT reads shape tensors on the host. They are a few bytes, not worth a second lease.
    if (tensor.is_shape_tensor() && !IsOnHost(placement)) {
      return {};
    }
    const std::optional<uint64_t> needed = FixedByteSize(placed.datatype(), ShapeOf(placed));
    if (bound.send_inline() || (!needed && bound.byte_size() == 0)) {
      return {};
    }
    if (needed && bound.byte_size() != 0 && bound.byte_size() < *needed) {
      return FailTensor(v1::REASON_TENSOR_MISMATCH, placed.name(),
                        "tensor {} of shape {} needs {} bytes, but its bound is {}",
                        Quoted(placed.name()), FormatShape(ShapeOf(placed)), *needed,
                        bound.byte_size());
    }
    const int index = PartFor(placement);
    v1::LayoutPart& part = *layout_.mutable_parts(index);
    const ByteRange room = {
        .offset =
            RoundUp(part.byte_size(), IsOnHost(placement) ? kHostAlignment : kDeviceAlignment),
        .size = std::max(needed.value_or(0), bound.byte_size())};
    if (room.End() == kTooLarge) {
      return FailTensor(v1::REASON_TENSOR_MISMATCH, placed.name(),
                        "tensor {} of shape {} is too large: its size overflows",
                        Quoted(placed.name()), FormatShape(ShapeOf(placed)));
    }
    part.set_byte_size(room.End());
    placed.set_part(index);
    *placed.mutable_slice() = SliceOf(/*lease_id=*/0, room);
    return {};
  }

  int PartFor(const v1::Placement& placement) {
    const v1::MemoryKind kind = IsOnHost(placement) ? v1::MEMORY_KIND_HOST : placement.memory();
    for (int index = 0; index < layout_.parts_size(); ++index) {
      const v1::Placement& known = layout_.parts(index).placement();
      if (known.memory() == kind && known.device() == placement.device()) {
        return index;
      }
    }
    v1::Placement& added = *layout_.add_parts()->mutable_placement();
    added.set_memory(kind);
    added.set_device(placement.device());
    return layout_.parts_size() - 1;
  }

  const v1::LayoutSpec& spec_;
  const Model& model_;
  std::map<const v1::TensorSpec*, v1::TensorBound> bounds_;
  BatchRows batch_ = {.may_split = spec_.split()};
  v1::Layout layout_;
};

}  // namespace

Result<v1::Layout> PlanLayout(const v1::LayoutSpec& spec, const Model& model) {
  return Planner(spec, model).Plan();
}

}  // namespace tensorlease::daemon
