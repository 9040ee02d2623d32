// Places a relayed request's inline outputs in lease memory that the request supplies.
#pragma once

#include <map>

#include "api/native/placing.h"
#include "base/scheduler.h"
#include "inference/inference.pb.h"

namespace tensorlease::daemon {

class OutputRoom {
 public:
  // If the request cannot be repeated, outputs come inline and are copied, so that an oversized one
  // cannot fail it.
  OutputRoom(Declarations& declarations, bool is_repeatable)
      : declarations_(declarations), is_repeatable_(is_repeatable) {}

  // The request must match its model. If `original` names no outputs, this adds them.
  void Plan(v1::InferRequest& request, inference::ModelInferRequest& original, const Model& model,
            const std::vector<Pin>& pins);
  // Copies the outputs that came inline into the room. Does nothing unless Plan was called.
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
