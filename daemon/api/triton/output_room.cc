#include "api/triton/output_room.h"

namespace tensorlease::daemon {

void OutputRoom::Plan(v1::InferRequest& request, inference::ModelInferRequest& original,
                      const Model& model, const std::vector<Pin>& pins) {
  has_planned_ = true;
  if (!request.has_output_room()) {
    return;
  }
  const Declarations none;
  placing_.Plan(request, model, is_repeatable_ ? declarations_ : none, pins);
  for (int index = original.outputs_size(); index < request.outputs_size(); ++index) {
    original.add_outputs()->set_name(request.outputs(index).name());
  }
}

void OutputRoom::Fill(const v1::InferRequest& request, const Model& model,
                      const std::vector<Pin>& pins, v1::InferResponse& response, Done<> done) {
  if (!has_planned_) {
    done({});
    return;
  }
  placing_.Place(request, model, declarations_, response);
  auto conclude = [this, &request, &response,
                   done = std::move(done)](const Result<>& copied) mutable {
    wanted_ = placing_.RoomWanted(request, response);
    for (int index = 0; index < response.outputs_size(); ++index) {
      const v1::Tensor& output = response.outputs(index);
      if (output.has_slice() && output.slice().lease_id() == request.output_room().lease_id()) {
        placed_.emplace(index, output.slice());
      }
    }
    done(copied);
  };
  if (Scheduler* workers = placing_.Workers(pins)) {
    workers->Offload([this, &pins] { return placing_.Copy(pins); }, std::move(conclude));
  } else {
    conclude({});
  }
}

}  // namespace tensorlease::daemon
