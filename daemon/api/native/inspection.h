#pragma once

#include <functional>
#include <vector>

#include "broker/lease/region.h"

namespace tensorlease::daemon {

using Tensors = google::protobuf::RepeatedPtrField<v1::Tensor>;
using TensorFilter = std::function<bool(const v1::Tensor&)>;

// Reads tensors from a client's memory, in the few cases where the daemon needs their contents.
class Inspection {
 public:
  // Picks the wanted tensors that are in slices. The tensors and the pins must outlive this.
  Inspection(Tensors& tensors, const TensorFilter& wanted, const std::vector<Pin>& pins);

  bool IsEmpty() const { return subjects_.empty(); }
  // The scheduler to call Run on. Not valid if the inspection is empty.
  Scheduler& Workers() const { return *workers_; }

  // Makes the slices of BYTES tensors exact, and brings other tensors inline. Blocks.
  Result<> Run() const;

 private:
  struct Subject {
    v1::Tensor* tensor;
    const Backing* backing;
  };

  std::vector<Subject> subjects_;
  Scheduler* workers_ = nullptr;
};

}  // namespace tensorlease::daemon
