// How many bytes a tensor takes.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "broker/memory.h"
#include "broker/model.h"

namespace tensorlease::daemon {

// Nothing if the size depends on an open dimension, or on the lengths of BYTES elements. Saturates.
std::optional<uint64_t> FixedByteSize(v1::DataType datatype, Shape shape);

// The size of a tensor of zeros, or of empty strings.
uint64_t BytesOfZeros(const v1::Tensor& tensor);
uint64_t BytesOfZeros(const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors);

uint64_t InlineBytes(const auto& tensors) {
  uint64_t total = 0;
  for (const v1::Tensor& tensor : tensors) {
    total += tensor.data().size();
  }
  return total;
}

// The shape that a tensor has in a batch of this size (0 if that is not known).
std::vector<int64_t> ShapeInBatch(const Model& model, const v1::TensorSpec& spec,
                                  int64_t batch_size);

// The size of a BYTES tensor that starts `data`, found by walking its length prefixes.
Result<uint64_t> MeasureStrings(const v1::Tensor& tensor, std::string_view data);

// The same for one that starts its slice. Its owner may be changing it meanwhile, so each length
// is read once, and bounded. Blocks.
Result<uint64_t> MeasureStrings(const v1::Tensor& tensor, const Backing& backing);

}  // namespace tensorlease::daemon
