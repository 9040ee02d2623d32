// Model::Infer's way from the caller's tensors to a request: plan, lease from the pool, copy.
#include <algorithm>
#include <bit>

#include "draft.h"
#include "wire.h"

namespace tensorlease::internal {
namespace {

// Copying this much costs less than the calls that keeping a lease would bring.
constexpr std::size_t kAlwaysCopied = std::size_t{64} << 10U;
// A result may keep a lease of up to this many times its size.
constexpr std::size_t kWorstWaste = 4;
constexpr std::size_t kLeastStringRoom = 4096;
// Beyond this many requests in flight, a small one is not worth a lease of its own.
constexpr std::size_t kManyRequests = 256;
constexpr std::size_t kSmallRequest = std::size_t{16} << 10U;

v1::LayoutSpec SpecFor(Session& session, const ModelState& model, const Tensors& inputs,
                       const InferOptions& options) {
  v1::LayoutSpec spec;
  spec.set_model(model.name);
  spec.set_version(model.version);
  for (const auto& [name, tensor] : inputs) {
    const TensorState& input = *StateOf(tensor);
    v1::TensorBound& bound = *spec.add_tensors();
    bound.set_name(name);
    *bound.mutable_shape() = ToWire(input.shape);
    if (input.byte_size == 0 || input.IsIn(session.ledger())) {
      bound.set_send_inline(true);
      continue;
    }
    if (input.datatype == DataType::kBytes) {
      // Rounded up, or each new length would need a plan of its own.
      bound.set_byte_size(std::bit_ceil(std::max(input.byte_size, kLeastStringRoom)));
    }
    if (input.gpu != nullptr) {
      *bound.mutable_placement() = ToWire(Placement{Memory::kCuda, input.gpu->uuid()});
    }
  }
  for (const RequestedOutput& output : options.outputs) {
    spec.add_outputs(output.name);
    if (output.into || output.classification > 0) {
      v1::TensorBound& bound = *spec.add_tensors();
      bound.set_name(output.name);
      bound.set_is_output(true);
      bound.set_send_inline(true);
    }
  }
  return spec;
}

const v1::LayoutTensor* FindInput(const v1::Layout& layout, const std::string& name) {
  const auto found = std::ranges::find(layout.inputs(), name, &v1::LayoutTensor::name);
  return found == layout.inputs().end() ? nullptr : &*found;
}

std::optional<Error> CheckTypes(const ModelState& model, const v1::Layout& layout,
                                const Tensors& inputs) {
  for (const auto& [name, tensor] : inputs) {
    const v1::LayoutTensor* planned = FindInput(layout, name);
    if (planned != nullptr && FromWire(planned->datatype()) != tensor.datatype()) {
      return WrongType(model.name, *planned, *StateOf(tensor));
    }
  }
  return std::nullopt;
}

std::shared_ptr<const v1::Layout> PlanFor(Draft& draft, const ModelState& model,
                                          const Tensors& inputs, const InferOptions& options) {
  Catalogue& catalogue = draft.session->catalogue();
  const v1::LayoutSpec spec = SpecFor(*draft.session, model, inputs, options);
  std::shared_ptr<const v1::Layout> layout = catalogue.Plan(spec, draft.deadline);
  if (CheckTypes(model, *layout, inputs)) {
    // It may be the plan that is out of date.
    catalogue.Describe(model.name, model.version, draft.deadline);
    layout = catalogue.Plan(spec, draft.deadline);
    if (const std::optional<Error> error = CheckTypes(model, *layout, inputs)) {
      throw Error(*error);
    }
  }
  return layout;
}

// Leaves null the parts in which no tensor lies.
std::vector<Hold> LeaseParts(Draft& draft, const v1::Layout& layout, bool with_outputs) {
  std::vector<Hold> parts(layout.parts_size());
  const auto lease_for = [&](const v1::LayoutTensor& tensor) {
    if (HasRoom(tensor) && !parts.at(tensor.part())) {
      const v1::LayoutPart& part = layout.parts(static_cast<int>(tensor.part()));
      parts[tensor.part()] = draft.session->leases().AcquireScratch(
          part.byte_size(), part.placement(), draft.deadline);
    }
  };
  std::ranges::for_each(layout.inputs(), lease_for);
  for (const v1::LayoutTensor& output : layout.outputs()) {
    if (with_outputs && HasRoom(output)) {
      lease_for(output);
      draft.scratch_lease = parts[output.part()]->info.id;
      draft.copy_below = std::max<std::size_t>(
          kAlwaysCopied, layout.parts(static_cast<int>(output.part())).byte_size() / kWorstWaste);
    }
  }
  return parts;
}

// Thousands of waiting requests would otherwise use up the daemon's memory and descriptors.
bool ShouldTravelInline(Session& session, const v1::Layout& layout) {
  const auto is_small = [](const v1::LayoutPart& part) {
    return part.byte_size() <= kSmallRequest && part.placement().memory() <= v1::MEMORY_KIND_HOST;
  };
  return std::ranges::all_of(layout.parts(), is_small) &&
         session.lane().Count(CallKind::kRequest) >= kManyRequests;
}

}  // namespace

Draft Stage(const std::shared_ptr<Session>& session, const ModelState& model, const Tensors& inputs,
            const InferOptions& options, Deadline deadline, bool streaming) {
  Draft draft(session, model, options, deadline);
  const std::shared_ptr<const v1::Layout> layout = PlanFor(draft, model, inputs, options);
  draft.message.set_model_revision(layout->model_revision());
  draft.may_resend = true;

  const v1::Layout& nothing = v1::Layout::default_instance();
  const v1::Layout& rooms = ShouldTravelInline(*session, *layout) ? nothing : *layout;
  const std::vector<Hold> parts = LeaseParts(draft, rooms, /*with_outputs=*/!streaming);
  for (const auto& [name, tensor] : inputs) {
    const v1::LayoutTensor* planned = FindInput(rooms, name);
    // What does not fit its room cannot be right, and the daemon will say why.
    const bool fits = planned != nullptr && HasRoom(*planned) &&
                      tensor.byte_size() <= planned->slice().byte_size();
    draft.AddInput(name, fits ? draft.CopyInto(parts[planned->part()], planned->slice().offset(),
                                               *StateOf(tensor))
                              : tensor);
  }
  draft.AddOutputs(options.outputs, streaming ? nothing : rooms, parts);
  if (!options.outputs.empty()) {
    draft.CopyOverwrittenInputs();
  }
  return draft;
}

}  // namespace tensorlease::internal
