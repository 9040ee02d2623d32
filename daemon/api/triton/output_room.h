// The room in a lease that a relayed request may bring for the outputs that it asks for inline.
#pragma once

#include <map>

#include "api/native/placing.h"
#include "base/scheduler.h"
#include "inference/inference.pb.h"

namespace tensorlease::daemon {

class OutputRoom {
 public:
  // Unless the request can be repeated, outputs are copied to the room, where none can fail it.
  OutputRoom(Declarations& declarations, bool is_repeatable)
      : declarations_(declarations), is_repeatable_(is_repeatable) {}

  // For a request that conforms to its model. `original` is given the outputs that it left unnamed.
  void Plan(v1::InferRequest& request, inference::ModelInferRequest& original, const Model& model,
            const std::vector<Pin>& pins);
  // Copies in the outputs that came inline, if it has planned.
  void Fill(const v1::InferRequest& request, const Model& model, const std::vector<Pin>& pins,
            v1::InferResponse& response, Done<> done);

  // By index among the response's outputs.
  const std::map<uint32_t, v1::Slice>& Placed() const { return placed_; }
  uint64_t Wanted() const { return wanted_; }

 private:
  Declarations& declarations_;
  const bool is_repeatable_;
  bool has_planned_ = false;
  Placing placing_;
  std::map<uint32_t, v1::Slice> placed_;
  uint64_t wanted_ = 0;
};

}  // namespace tensorlease::daemon
