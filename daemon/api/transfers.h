// Reads and writes of a client's memory. They block, so they are collected and run on a worker.
#pragma once

#include <utility>
#include <vector>

#include "broker/lease/pin.h"

namespace tensorlease::daemon {

class Transfers {
 public:
  using Step = Function<Result<>(Backing&)>;

  // The slice must stay pinned until the steps have run.
  void Add(const Pin& pin, Step step) {
    steps_.emplace_back(&pin.Bytes(), std::move(step));
    if (workers_ == nullptr || !pin.In().OnHost()) {
      workers_ = &pin.In().Workers();
    }
  }

  bool IsEmpty() const { return steps_.empty(); }

  // Runs the steps in order until one fails. If there are none, `then` runs at once.
  void Run(auto then) {
    if (IsEmpty()) {
      then(Result<>());
      return;
    }
    auto run_all = [steps = std::move(steps_)]() mutable -> Result<> {
      for (auto& [backing, step] : steps) {
        RETURN_IF_ERROR(step(*backing));
      }
      return {};
    };
    workers_->Offload(std::move(run_all), std::move(then));
  }

 private:
  std::vector<std::pair<Backing*, Step>> steps_;
  Scheduler* workers_ = nullptr;
};

// Replaces a tensor's slice with its contents.
inline Result<> BringInline(v1::Tensor& tensor, const Backing& backing) {
  std::string data(tensor.slice().byte_size(), '\0');
  return backing.Read(tensor.slice().offset(), data).map([&] { tensor.set_data(std::move(data)); });
}

}  // namespace tensorlease::daemon
