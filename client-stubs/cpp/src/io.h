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

#include "draft.h"
#include "session.h"
#include "tensor_state.h"
#include "tensorlease/lease.h"

namespace tensorlease::internal {

// What is the same for every Io of one Layout.
struct Blueprint {
  // Plans the layout, or finds the plan in the catalogue.
  Blueprint(std::shared_ptr<const ModelState> model, std::shared_ptr<Session> session,
            const Layout& wanted, Deadline deadline);

  // Queues for room until `room_by`.
  std::vector<Hold> LeaseParts(Deadline deadline, Deadline room_by) const;

  std::shared_ptr<const ModelState> model;
  std::shared_ptr<Session> session;
  std::shared_ptr<const v1::Layout> layout;
  std::shared_ptr<const v1::ModelInfo> info;
};

class IoState {
 public:
  IoState(Blueprint blueprint, std::vector<Hold> parts);

  const Blueprint& blueprint() const { return blueprint_; }

  Tensor Input(std::string_view name);
  void Reshape(const Shapes& shapes);
  void Write(std::string_view name, const Tensor& source);
  void Bind(std::string_view name, const Tensor& source);
  Draft MakeDraft(const InferOptions& options, Deadline deadline);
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
  void ReshapeLocked(const Shapes& shapes);
  bool IsInRoomAs(const Slot& slot, const Shape& shape) const;
  void CheckType(const Slot& slot, const Tensor& source) const;

  const Blueprint blueprint_;
  const RoundCounter rounds_;

  std::mutex mutex_;
  // Empty once released.
  std::vector<Hold> parts_;
  Slots inputs_;
};

}  // namespace tensorlease::internal
