#pragma once

#include <functional>
#include <vector>

#include "broker/lease/region.h"

namespace tensorlease::daemon {

using Tensors = google::protobuf::RepeatedPtrField<v1::Tensor>;
using TensorFilter = std::function<bool(const v1::Tensor&)>;

// The few cases in which the daemon has to look into a client's memory.
class Inspection {
 public:
  // Of the wanted tensors that lie in slices. The tensors and the pins must outlive it.
  Inspection(Tensors& tensors, const TensorFilter& wanted, const std::vector<Pin>& pins);

  bool IsEmpty() const { return subjects_.empty(); }
  // Where to run it, unless it is empty.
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
