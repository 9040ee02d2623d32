#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "lease_plan.h"
#include "request_builder.h"
#include "tensor_state.h"
#include "tensorlease/lease.h"

namespace tensorlease::internal {

class IoState {
 public:
  IoState(LeasePlan plan, std::vector<Hold> parts);

  const LeasePlan& plan() const { return plan_; }

  Tensor Input(std::string_view name);
  void Reshape(const Shapes& shapes);
  void Write(std::string_view name, const Tensor& source);
  void Bind(std::string_view name, const Tensor& source);
  RequestBuilder MakeRequest(const InferOptions& options, Deadline deadline);
  std::vector<Hold> Parts();
  void Release();

 private:
  struct Slot {
    const v1::LayoutTensor* planned = nullptr;
    // Whether its first dimension is the model's batch.
    bool batched = false;
    // What the next request sends. Empty for an input with no room that was not yet set.
    Tensor tensor;
    // Whether `tensor` lies elsewhere than in the input's room.
    bool elsewhere = false;
  };
  using Slots = std::map<std::string, Slot, std::less<>>;

  std::unique_lock<std::mutex> Lock();
  Slot& Find(Slots& slots, std::string_view name) const;
  Tensor InRoom(const v1::LayoutTensor& planned, const Shape& shape) const;
  std::string AdviceFor(const v1::LayoutTensor& planned, const Shape& shape) const;
  void ReshapeLocked(const Shapes& shapes);
  bool IsInRoomAs(const Slot& slot, const Shape& shape) const;
  void CheckType(const Slot& slot, const Tensor& source) const;
  void AddTensors(RequestBuilder& request, const Slots& inputs,
                  const std::vector<RequestedOutput>& outputs) const;
  std::shared_ptr<const EncodedTensors> EncodeTensors() const;

  const LeasePlan plan_;
  const RoundCounter rounds_;

  std::mutex mutex_;
  // Empty once released.
  std::vector<Hold> parts_;
  Slots inputs_;
  // For requests whose tensors all lie in their rooms. Null again after each Reshape.
  std::shared_ptr<const EncodedTensors> encoded_;
};

}  // namespace tensorlease::internal
