#include "routine.h"

#include "wire.h"

namespace tensorlease::internal {

Routine::Routine(v1::InferRequest& message) {
  v1::InferRequest taken;
  taken.mutable_inputs()->Swap(message.mutable_inputs());
  taken.mutable_outputs()->Swap(message.mutable_outputs());
  tensors_ = taken.SerializeAsString();
}

std::shared_ptr<const v1::InferResponse> Routine::Recognise(const std::string& reply) {
  constexpr std::size_t kLongestReply = 1024;
  if (reply.size() > kLongestReply) {
    return nullptr;
  }
  const std::scoped_lock lock(mutex_);
  if (!last_response_ || reply != last_reply_) {
    last_response_ = std::make_shared<const v1::InferResponse>(Parse<v1::InferResponse>(reply));
    last_reply_ = reply;
  }
  return last_response_;
}

}  // namespace tensorlease::internal
