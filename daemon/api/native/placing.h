// Where the outputs of a request go. Triton does not hold a model to the sizes that it declares,
// and fails a request whose output does not fit. So a slice that was sized by a declaration is
// given to Triton only once a reply has borne that out. Until then the output comes inline, and is
// copied.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "api/native/layout.h"
#include "api/outputs.h"
#include "broker/lease/region.h"
#include "broker/model.h"

namespace tensorlease::daemon {

class Placing {
 public:
  // Gives the request's outputs the slices that Triton is to get, and takes the others away.
  void Plan(v1::InferRequest& request, const Model& model, const Declarations& declarations,
            const std::vector<Pin>& pins);

  // Learns from the sizes of the outputs, and finds places for those that came inline.
  void Place(const v1::InferRequest& request, const Model& model, Declarations& declarations,
             v1::InferResponse& response);

  // Null if nothing has to be copied.
  Scheduler* Workers(const std::vector<Pin>& pins) const;
  // How many of those bytes go to regions that Triton cannot map.
  uint64_t BytesToCopiedRegions(const std::vector<Pin>& pins) const;
  // Copies those outputs to their places. Blocks.
  Result<> Copy(const std::vector<Pin>& pins) const;

  // For a response whose slices are exact.
  uint64_t RoomWanted(const v1::InferRequest& request, const v1::InferResponse& response) const;

 private:
  struct Move {
    v1::Tensor* output;
    v1::Slice slice;
  };

  std::optional<v1::Slice> TakeRoom(uint64_t bytes);

  // What is left of the request's `output_room`.
  v1::Slice room_;
  uint64_t alignment_ = kHostAlignment;
  // By output: the slices that were taken away.
  std::map<std::string, v1::Slice> withheld_;
  // The outputs that Triton is to write in the room.
  std::set<std::string> in_room_;
  std::vector<Move> moves_;
};

// From the backend's order to the request's, or else the model's.
void SortOutputs(const v1::InferRequest& request, const Model& model, v1::InferResponse& response);

}  // namespace tensorlease::daemon
