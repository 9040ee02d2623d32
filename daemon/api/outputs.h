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

#include "base/result.h"
#include "broker/request/job.h"

namespace tensorlease::daemon {

// Backends may use a tensor in place, with vector instructions.
inline constexpr uint64_t kHostAlignment = 64;
inline constexpr uint64_t kDeviceAlignment = 256;

// Unset if the declaration leaves it open.
std::optional<uint64_t> DeclaredByteSize(const v1::InferRequest& request, const Model& model,
                                         const v1::TensorSpec& output);
// Fills in the size of the reply. What the model declares is only a hint.
void GuessReplySize(const v1::InferRequest& request, const Model& model, Plan& plan);

// Whether each model has kept to the sizes that it declares.
class Declarations {
 public:
  // Unset until a reply has shown whether the output has its declared size.
  std::optional<bool> WasKept(const Model& model, const std::string& output) const;
  void Note(const Model& model, const std::string& output, bool kept);
  // Compares an output that came inline with its declaration.
  void NoteInline(const v1::InferRequest& request, const Model& model, const v1::Tensor& output);
  bool Has(const Model& model) const { return by_model_.contains(model.info.name()); }

 private:
  struct Record {
    uint64_t revision = 0;
    // By output name. Once false, an entry stays false.
    std::map<std::string, bool> kept;
  };

  std::map<std::string, Record> by_model_;
};

class Placing {
 public:
  // Sets the slices that Triton will write to, and removes the others from the request.
  Placing(v1::InferRequest& request, const Model& model, const Declarations& declarations,
          const Pins& pins);

  // Finds a slice for an output that came inline, if there is room for it.
  std::optional<v1::Slice> Place(const v1::Tensor& output);

  // The `output_room` that this response needs. Its slices must have their exact sizes.
  uint64_t RoomWanted(const v1::InferRequest& request, const v1::InferResponse& response) const;

 private:
  std::optional<v1::Slice> TakeRoom(uint64_t bytes);

  // What is left of the request's `output_room`.
  v1::Slice room_;
  uint64_t alignment_ = kHostAlignment;
  // The slices that were removed from the request, by output name.
  std::map<std::string, v1::Slice> withheld_;
  // The outputs that Triton is to write in the room.
  std::set<std::string> in_room_;
};

// Sets the slice of an output that Triton wrote to a region. Fixed-size types get their exact size.
// A BYTES output gets the whole slice, because it has not been measured yet.
Result<> BindOutput(const v1::Slice& slice, v1::Tensor& output);

// Sorts the outputs into the order of the request, or of the model if the request names none.
void SortOutputs(const v1::InferRequest& request, const Model& model, v1::InferResponse& response);

}  // namespace tensorlease::daemon
