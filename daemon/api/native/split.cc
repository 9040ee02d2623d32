#include "api/native/split.h"

#include <algorithm>

#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

v1::Tensor WithRows(const v1::Tensor& whole, int64_t rows) {
  v1::Tensor tensor;
  tensor.set_name(whole.name());
  tensor.set_datatype(whole.datatype());
  *tensor.mutable_shape() = whole.shape();
  tensor.set_shape(0, rows);
  return tensor;
}

v1::Slice Within(v1::Slice slice, ByteRange range) {
  slice.set_offset(slice.offset() + range.offset);
  slice.set_byte_size(range.size);
  return slice;
}

uint64_t BytesOf(const v1::Tensor& tensor) {
  return tensor.has_slice() ? tensor.slice().byte_size() : tensor.data().size();
}

}  // namespace

bool Split::IsNeeded(const v1::InferRequest& request, const Model& model) {
  if (!request.split() || model.info.max_batch_size() == 0 || request.inputs().empty()) {
    return false;
  }
  const int64_t rows = request.inputs(0).shape(0);
  return rows == 0 || rows > model.info.max_batch_size();
}

Split::Split(const v1::InferRequest& request, const Model& model, size_t at_once)
    : rows_(request.inputs(0).shape(0)),
      batch_size_(model.info.max_batch_size()),
      at_once_(at_once) {
  outline_.set_model(request.model());
  outline_.set_version(request.version());
  outline_.set_id(request.id());
  outline_.set_priority(request.priority());
  outline_.set_queue_timeout_us(request.queue_timeout_us());
  *outline_.mutable_parameters() = request.parameters();
}

Result<> Split::FindStrings(const v1::InferRequest& request, const Pins& pins) {
  for (const v1::Tensor& input : request.inputs()) {
    if (input.datatype() != v1::DATA_TYPE_BYTES) {
      continue;
    }
    std::vector<uint64_t>& offsets = string_offsets_[input.name()] = {0};
    for (int64_t batch = 0; batch < Batches(); ++batch) {
      const uint64_t start = offsets.back();
      v1::Tensor rest = WithRows(input, RowsIn(batch));
      *rest.mutable_slice() = Within(input.slice(), {start, BytesOf(input) - start});
      const Result<uint64_t> size =
          input.has_slice() ? MeasureStrings(rest, PinOf(pins, input.slice()).Bytes())
                            : MeasureStrings(rest, std::string_view(input.data()).substr(start));
      RETURN_IF_ERROR(size);
      offsets.push_back(start + *size);
    }
  }
  return {};
}

ByteRange Split::RangeOf(int64_t batch, uint64_t whole_bytes) const {
  const uint64_t row_bytes = whole_bytes / rows_;
  return {.offset = batch * batch_size_ * row_bytes, .size = RowsIn(batch) * row_bytes};
}

v1::InferRequest Split::Batch(const v1::InferRequest& whole, int64_t batch) const {
  v1::InferRequest request = outline_;
  for (const v1::Tensor& input : whole.inputs()) {
    ByteRange range = RangeOf(batch, BytesOf(input));
    if (const auto found = string_offsets_.find(input.name()); found != string_offsets_.end()) {
      const std::vector<uint64_t>& offsets = found->second;
      range = {.offset = offsets[batch], .size = offsets[batch + 1] - offsets[batch]};
    }
    v1::Tensor& tensor = *request.add_inputs() = WithRows(input, RowsIn(batch));
    if (input.has_slice()) {
      *tensor.mutable_slice() = Within(input.slice(), range);
    } else {
      tensor.set_data(input.data().substr(range.offset, range.size));
    }
  }
  *request.mutable_outputs() = whole.outputs();
  for (v1::RequestedOutput& output : *request.mutable_outputs()) {
    if (output.has_slice()) {
      *output.mutable_slice() = Within(output.slice(), RangeOf(batch, output.slice().byte_size()));
    }
  }
  return request;
}

v1::InferResponse EmptyResponse(const v1::InferRequest& request, const Model& model) {
  v1::InferResponse response;
  response.set_model(model.info.name());
  response.set_version(request.version());
  for (const v1::TensorSpec& spec : model.info.outputs()) {
    if (!IsWanted(request, spec.name())) {
      continue;
    }
    v1::Tensor& output = *response.add_outputs();
    output.set_name(spec.name());
    output.set_data("");
    if (const auto classes = Requested(request, spec.name()).classification(); classes > 0) {
      output.set_datatype(v1::DATA_TYPE_BYTES);
      output.add_shape(0);
      output.add_shape(classes);
    } else {
      output.set_datatype(spec.datatype());
      // Every open dimension becomes 0, including the batch dimension.
      for (const int64_t dimension : spec.shape()) {
        output.add_shape(std::max<int64_t>(dimension, 0));
      }
    }
  }
  return response;
}

}  // namespace tensorlease::daemon
