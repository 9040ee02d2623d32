#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "base/result.h"
#include "broker/request/job.h"

namespace tensorlease::daemon {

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

// Fills in the size of the reply. What the model declares is only a hint.
void GuessReplySize(const v1::InferRequest& request, const Model& model, Plan& plan);

// Unset if the declaration leaves it open.
std::optional<uint64_t> DeclaredByteSize(const v1::InferRequest& request, const Model& model,
                                         const v1::TensorSpec& output);

// Sets the slices of the outputs that went to a region. Fixed-size types get their exact size.
// BYTES outputs get the whole slice, because they have not been measured yet.
Result<> BindOutputs(const v1::InferRequest& request, v1::InferResponse& response);

}  // namespace tensorlease::daemon
