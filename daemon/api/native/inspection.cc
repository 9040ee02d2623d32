#include "api/native/inspection.h"

#include "broker/request/pinning.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {

Inspection::Inspection(Tensors& tensors, const TensorFilter& wanted, const std::vector<Pin>& pins) {
  for (v1::Tensor& tensor : tensors) {
    if (!tensor.has_slice() || !wanted(tensor)) {
      continue;
    }
    const Pin& pin = PinOf(pins, tensor.slice());
    subjects_.push_back({.tensor = &tensor, .backing = &pin.Bytes()});
    if (workers_ == nullptr || !pin.In().OnHost()) {
      workers_ = &pin.In().Workers();
    }
  }
}

Result<> Inspection::Run() const {
  for (const auto& [tensor, backing] : subjects_) {
    if (tensor->datatype() == v1::DATA_TYPE_BYTES) {
      Result<uint64_t> size = MeasureStrings(*tensor, *backing);
      if (!size) {
        return Forward(size);
      }
      tensor->mutable_slice()->set_byte_size(*size);
    } else {
      std::string data(tensor->slice().byte_size(), '\0');
      RETURN_IF_ERROR(backing->Read(tensor->slice().offset(), data));
      tensor->set_data(std::move(data));
    }
  }
  return {};
}

}  // namespace tensorlease::daemon
