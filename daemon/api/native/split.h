// A request with more rows than its model takes at once goes to Triton as several batches. They are
// slices of the same memory, so to the broker it stays one request, with one set of pins.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "api/context.h"

namespace tensorlease::daemon {

class Split {
 public:
  // For a request that has been checked against its model.
  static bool IsNeeded(const v1::InferRequest& request, const Model& model);

  Split(const v1::InferRequest& request, const Model& model, size_t at_once);

  // Finds where each batch starts in the BYTES inputs, whose sizes must be exact. Blocks.
  Result<> FindStrings(const v1::InferRequest& request, const Pins& pins);

  size_t AtOnce() const { return at_once_; }
  int64_t Rows() const { return rows_; }
  int64_t Batches() const { return (rows_ + batch_size_ - 1) / batch_size_; }
  int64_t RowsIn(int64_t batch) const {
    return std::min(batch_size_, rows_ - (batch * batch_size_));
  }

  // Each output slice of `whole` must have exactly the size that the model declares.
  v1::InferRequest Batch(const v1::InferRequest& whole, int64_t batch) const;

 private:
  ByteRange RangeOf(int64_t batch, uint64_t whole_bytes) const;

  int64_t rows_;
  int64_t batch_size_;
  size_t at_once_;
  // For each input, the offset of every batch, followed by the end of the last.
  std::map<std::string, std::vector<uint64_t>> string_offsets_;
  // The request without its tensors.
  v1::InferRequest outline_;
};

// Sends the batches of a request, and joins their replies into one. It sends no more batches once
// one has failed or the caller has gone. `done` runs when every batch that was sent has been
// answered, so its error says whether they have settled.
Task SendInBatches(ApiContext& context, Request& request, const Split& split, Submission whole,
                   Function<void(TritonReply)> done);

// Builds the response to a request with no rows.
v1::InferResponse EmptyResponse(const v1::InferRequest& request, const Model& model);

}  // namespace tensorlease::daemon
