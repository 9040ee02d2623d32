// Decides where a request's outputs go. Triton does not enforce the sizes that a model declares,
// and fails a request whose output does not fit its slice. So a slice that was sized from a
// declaration is passed to Triton only after a reply has confirmed that size. Until then the output
// comes inline, and the daemon copies it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "api/outputs.h"

namespace tensorlease::daemon {

// Backends may use a tensor in place, with vector instructions.
inline constexpr uint64_t kHostAlignment = 64;
inline constexpr uint64_t kDeviceAlignment = 256;

class Placing {
 public:
  // An output that came inline, and where it is to go.
  struct Move {
    v1::Tensor* output;
    v1::Slice slice;
  };

  // Sets the slices that Triton will write to, and removes the others from the request.
  void Plan(v1::InferRequest& request, const Model& model, const Declarations& declarations,
            const Pins& pins);

  // Records the outputs' sizes, and finds slices for those that came inline.
  std::vector<Move> Place(const v1::InferRequest& request, const Model& model,
                          Declarations& declarations, v1::InferResponse& response);

  // The `output_room` that this response needs. Its slices must have their exact sizes.
  uint64_t RoomWanted(const v1::InferRequest& request, const v1::InferResponse& response) const;

 private:
  std::optional<v1::Slice> TakeRoom(uint64_t bytes);

  // What is left of the request's `output_room`.
  v1::Slice room_;
  uint64_t alignment_ = kHostAlignment;
  // The slices that Plan removed, by output name.
  std::map<std::string, v1::Slice> withheld_;
  // The outputs that Triton is to write in the room.
  std::set<std::string> in_room_;
};

// Sorts the outputs into the order of the request, or of the model if the request names none.
void SortOutputs(const v1::InferRequest& request, const Model& model, v1::InferResponse& response);

}  // namespace tensorlease::daemon
