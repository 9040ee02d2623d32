#include "api/native/layout.h"

#include <algorithm>
#include <map>
#include <vector>

#include "api/checks.h"
#include "base/text.h"
#include "broker/arithmetic.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

v1::MemoryKind KindOf(const v1::Placement& placement) {
  return placement.memory() == v1::MEMORY_KIND_UNSPECIFIED ? v1::MEMORY_KIND_HOST
                                                           : placement.memory();
}

class Planner {
 public:
  Planner(const v1::LayoutSpec& spec, const Model& model) : spec_(spec), model_(model) {}

  Result<v1::Layout> Plan() {
    RETURN_IF_ERROR(spec_.split() ? CheckMaySplit(model_) : Result<>());
    RETURN_IF_ERROR(MatchBounds());
    for (const v1::TensorSpec& input : model_.info.inputs()) {
      if (!input.optional() || bounds_.contains(&input)) {
        RETURN_IF_ERROR(PlaceInput(input));
      }
    }
    auto outputs = ChooseOutputs();
    RETURN_IF_ERROR(outputs);
    for (const v1::TensorSpec* output : *outputs) {
      RETURN_IF_ERROR(PlaceOutput(*output));
    }
    return Finish();
  }

 private:
  Result<const v1::TensorSpec*> FindBounded(const v1::TensorBound& bound) const {
    auto output = model_.FindOutput(bound.name());
    if (bound.is_output()) {
      return output;
    }
    auto input = model_.FindInput(bound.name());
    return input || !output ? input : output;
  }

  Result<> MatchBounds() {
    for (const v1::TensorBound& bound : spec_.tensors()) {
      auto tensor = FindBounded(bound);
      RETURN_IF_ERROR(tensor);
      if (!bounds_.emplace(*tensor, &bound).second) {
        return FailTensor(v1::REASON_INVALID_REQUEST, bound.name(),
                          "the layout names tensor {} twice", Quoted(bound.name()));
      }
      if (!bound.shape().empty()) {
        RETURN_IF_ERROR(CheckShape(model_, **tensor, ShapeOf(bound), batch_));
      }
    }
    if (model_.HasSequenceBatcher() || model_.info.max_batch_size() == 1) {
      batch_.rows = batch_.rows.value_or(1);
    }
    return {};
  }

  Result<std::vector<const v1::TensorSpec*>> ChooseOutputs() const {
    std::vector<const v1::TensorSpec*> chosen;
    for (const std::string& name : spec_.outputs()) {
      auto output = model_.FindOutput(name);
      RETURN_IF_ERROR(output);
      chosen.push_back(*output);
    }
    if (chosen.empty()) {
      for (const v1::TensorSpec& output : model_.info.outputs()) {
        chosen.push_back(&output);
      }
    }
    return chosen;
  }

  const v1::TensorBound& BoundOf(const v1::TensorSpec& tensor) const {
    const auto bound = bounds_.find(&tensor);
    return bound == bounds_.end() ? v1::TensorBound::default_instance() : *bound->second;
  }

  void Describe(const v1::TensorSpec& tensor, v1::LayoutTensor& placed) const {
    placed.set_name(tensor.name());
    placed.set_datatype(tensor.datatype());
    *placed.mutable_shape() = BoundOf(tensor).shape();
    if (placed.shape().empty()) {
      const std::vector<int64_t> shape = ShapeInBatch(model_, tensor, batch_.rows.value_or(0));
      placed.mutable_shape()->Assign(shape.begin(), shape.end());
    }
  }

  Result<> PlaceInput(const v1::TensorSpec& input) {
    v1::LayoutTensor& placed = *layout_.add_inputs();
    Describe(input, placed);
    if (std::ranges::count(placed.shape(), -1) > 0) {
      return FailTensor(v1::REASON_TENSOR_MISMATCH, input.name(),
                        "input {} of model {} has the open shape {}: give the largest "
                        "shape that the layout must hold",
                        Quoted(input.name()), Quoted(model_.info.name()),
                        FormatShape(ShapeOf(placed)));
    }
    return GiveRoom(input, placed);
  }

  Result<> PlaceOutput(const v1::TensorSpec& output) {
    v1::LayoutTensor& placed = *layout_.add_outputs();
    Describe(output, placed);
    // Every response of a decoupled model would be written to the same place.
    return model_.info.decoupled() ? Result<>() : GiveRoom(output, placed);
  }

  Result<> GiveRoom(const v1::TensorSpec& tensor, v1::LayoutTensor& placed) {
    const v1::TensorBound& bound = BoundOf(tensor);
    const v1::Placement& placement = bound.has_placement() ? bound.placement() : spec_.placement();
    // TensorRT reads shape tensors on the host. They are a few bytes, not worth a second lease.
    if (tensor.is_shape_tensor() && KindOf(placement) != v1::MEMORY_KIND_HOST) {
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
    const bool on_host = part.placement().memory() == v1::MEMORY_KIND_HOST;
    const ByteRange room = {
        .offset = RoundUp(part.byte_size(), on_host ? kHostAlignment : kDeviceAlignment),
        .size = std::max(needed.value_or(0), bound.byte_size())};
    if (room.End() == kTooLarge) {
      return FailTensor(v1::REASON_TENSOR_MISMATCH, placed.name(),
                        "tensor {} of shape {} is too large: its size overflows",
                        Quoted(placed.name()), FormatShape(ShapeOf(placed)));
    }
    part.set_byte_size(room.End());
    placed.set_part(index);
    placed.mutable_slice()->set_offset(room.offset);
    placed.mutable_slice()->set_byte_size(room.size);
    return {};
  }

  int PartFor(const v1::Placement& placement) {
    for (int index = 0; index < layout_.parts_size(); ++index) {
      const v1::Placement& known = layout_.parts(index).placement();
      if (known.memory() == KindOf(placement) && known.device() == placement.device()) {
        return index;
      }
    }
    v1::Placement& added = *layout_.add_parts()->mutable_placement();
    added.set_memory(KindOf(placement));
    added.set_device(placement.device());
    return layout_.parts_size() - 1;
  }

  v1::Layout Finish() {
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

  const v1::LayoutSpec& spec_;
  const Model& model_;
  std::map<const v1::TensorSpec*, const v1::TensorBound*> bounds_;
  BatchRows batch_ = {.may_split = spec_.split()};
  v1::Layout layout_;
};

}  // namespace

Result<v1::Layout> PlanLayout(const v1::LayoutSpec& spec, const Model& model) {
  return Planner(spec, model).Plan();
}

}  // namespace tensorlease::daemon
