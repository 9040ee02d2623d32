// Reads and writes of a client's memory. They block, so they are collected and run on a worker.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "broker/lease/pin.h"
#include "broker/model.h"

namespace tensorlease::daemon {

class Transfers {
 public:
  void Add(Function<Result<>()> step) { steps_.push_back(std::move(step)); }

  // The step gets the pin's Backing. The slice must stay pinned until the steps have run.
  void Add(const Pin& pin, auto step) {
    Add(std::bind_front(std::move(step), std::ref(pin.Bytes())));
    if (!pin.In().OnHost()) {
      gpu_workers_ = &pin.In().Workers();
    }
  }

  // Moves an inline output to the pin's lease. It stays inline if any step fails.
  void Move(v1::Tensor& output, const Pin& pin, uint64_t offset) {
    Add(pin, [&output, offset](Backing& backing) { return backing.Write(offset, output.data()); });
    moved_.emplace_back(&output, SliceOf(Number(pin.In().Id()), {offset, output.data().size()}));
  }

  // Runs the steps in order until one fails. If there are none, `then` runs at once.
  void Run(Scheduler& loop, auto then) {
    if (steps_.empty()) {
      then(Result<>());
      return;
    }
    auto run_all = [steps = std::move(steps_), moved = std::move(moved_)]() mutable -> Result<> {
      for (auto& step : steps) {
        RETURN_IF_ERROR(step());
      }
      for (const auto& [output, slice] : moved) {
        *output->mutable_slice() = slice;
      }
      return {};
    };
    (gpu_workers_ != nullptr ? *gpu_workers_ : loop).Offload(std::move(run_all), std::move(then));
  }

 private:
  std::vector<Function<Result<>()>> steps_;
  std::vector<std::pair<v1::Tensor*, v1::Slice>> moved_;
  Scheduler* gpu_workers_ = nullptr;
};

// Replaces a tensor's slice with its contents.
inline Result<> BringInline(v1::Tensor& tensor, const Backing& backing) {
  std::string data(tensor.slice().byte_size(), '\0');
  return backing.Read(tensor.slice().offset(), data).map([&] { tensor.set_data(std::move(data)); });
}

}  // namespace tensorlease::daemon
