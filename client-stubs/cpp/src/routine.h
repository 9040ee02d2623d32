// What one request of an Io has in common with the next. A loop sends the same tensors, and gets
// the same reply, again and again: so neither is serialised or parsed more than once.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ledger.h"
#include "tensor_state.h"
#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::internal {

// The memory that a request names.
struct Footprint {
  std::vector<Hold> holds;
  std::vector<Access> accesses;
  std::vector<Tensor> inputs_in_place;
};

// It holds no lease, since a request may keep it for longer than it may keep those.
class Routine {
 public:
  // Takes the inputs and outputs out of the message.
  explicit Routine(v1::InferRequest& message);

  // A serialised request with nothing but those. It merges with one that is joined to it.
  const std::string& tensors() const { return tensors_; }

  // Null if the reply is too long to be worth remembering. From any thread.
  std::shared_ptr<const v1::InferResponse> Recognise(const std::string& reply);

 private:
  std::string tensors_;
  std::mutex mutex_;
  std::string last_reply_;
  std::shared_ptr<const v1::InferResponse> last_response_;
};

}  // namespace tensorlease::internal
