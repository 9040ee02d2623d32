#include "lease_plan.h"

#include <algorithm>
#include <utility>

#include "wire.h"

namespace tensorlease::internal {
namespace {

v1::LayoutSpec SpecFor(const ModelState& model, const Layout& wanted) {
  std::map<std::string, v1::TensorBound> bounds;
  for (const auto& [name, shape] : wanted.shapes) {
    *bounds[name].mutable_shape() = ToWire(shape);
  }
  for (const auto& [name, byte_size] : wanted.byte_sizes) {
    bounds[name].set_byte_size(byte_size);
  }
  for (const auto& [name, placement] : wanted.placements) {
    *bounds[name].mutable_placement() = ToWire(placement);
  }
  for (const std::string& name : wanted.without_room) {
    bounds[name].set_send_inline(true);
  }

  v1::LayoutSpec spec;
  spec.set_model(model.name);
  spec.set_version(model.version);
  spec.mutable_outputs()->Assign(wanted.outputs.begin(), wanted.outputs.end());
  spec.set_split(wanted.split);
  *spec.mutable_placement() = ToWire(wanted.placement);
  for (auto& [name, bound] : bounds) {
    bound.set_name(name);
    *spec.add_tensors() = std::move(bound);
  }
  return spec;
}

}  // namespace

LeasePlan::LeasePlan(std::shared_ptr<const ModelState> model, std::shared_ptr<Session> session,
                     const Layout& wanted, Deadline deadline)
    : model(std::move(model)),
      session(std::move(session)),
      split(wanted.split),
      generation(this->session->plans().generation()) {
  const v1::LayoutSpec spec = SpecFor(*this->model, wanted);
  layout = this->session->plans().Plan(spec, deadline);
  info = this->session->plans().Info(spec, *layout, deadline);
}

std::vector<Hold> LeasePlan::LeaseParts(Deadline deadline, Deadline room_by) const {
  std::vector<Hold> parts;
  for (const v1::LayoutPart& part : layout->parts()) {
    parts.push_back(session->leases().AcquireZeroed(std::max<std::size_t>(part.byte_size(), 1),
                                                    part.placement(), deadline,
                                                    room_by.remaining()));
  }
  return parts;
}

}  // namespace tensorlease::internal
