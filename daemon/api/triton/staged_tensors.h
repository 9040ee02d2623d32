// Passes the large inline tensors of one relayed request to Triton and back through staging memory
// (broker/lease/staging.h).
//
// Triton does not enforce the sizes that a model declares, and fails a request whose output does
// not fit its slice. So an output is staged only while it has always had its declared size.
//
// If the caller names no outputs, we name all that we know. For up to a second after a reload that
// bypassed the daemon, a response can therefore lack an output that the reload added.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "api/outputs.h"
#include "inference/inference.pb.h"

namespace tensorlease::daemon {

class StagedTensors {
 public:
  // Both are for a request that conforms to its model. `original` is as in Submission.
  void ChooseInputs(const v1::InferRequest& request, const inference::ModelInferRequest& original);
  void ChooseOutputs(const v1::InferRequest& request, const inference::ModelInferRequest& original,
                     const Model& model, const Declarations& declarations);

  // The inputs lie at the start of the region, and the outputs follow.
  uint64_t InputBytes() const { return input_bytes_; }
  uint64_t OutputBytes() const { return output_bytes_; }

  // Makes the request that is sent, and leaves `request` as it was. The pin must outlast the
  // copies.
  void PlaceIn(const Pin& pin, v1::InferRequest& request, const Model& model);
  const v1::InferRequest& ToSend() const { return to_send_; }

  // Both block.
  Result<> CopyIn(const v1::InferRequest& request) const;
  // Makes the outputs inline. Fails with the name of one whose size cannot be told.
  Result<> CopyOut(v1::InferResponse& response) const;

  // Whether staging the outputs caused this error, so that an inline request would avoid it.
  bool Caused(const Error& error) const;

 private:
  // Inputs by index, and outputs by name. Output offsets count from the end of the inputs.
  std::map<int, ByteRange> inputs_;
  std::map<std::string, ByteRange> outputs_;
  uint64_t input_bytes_ = 0;
  uint64_t output_bytes_ = 0;
  // The caller named no outputs, so we name all of the model's.
  bool names_outputs_ = false;
  Backing* backing_ = nullptr;
  v1::InferRequest to_send_;
};

}  // namespace tensorlease::daemon
