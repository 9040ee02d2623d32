// Inference over Triton's gRPC port. A request has a call of its own, or shares a channel: there is
// one for each sequence, and one for each caller's stream and model.
#pragma once

#include <map>
#include <tuple>

#include "upstream/grpc/channel.h"

namespace tensorlease::daemon {

class GrpcRoute {
 public:
  GrpcRoute(Scheduler& scheduler, GrpcClient& client) : scheduler_(scheduler), client_(client) {}

  // Returns a task that cancels the request, or abandons it as a Channel does.
  Task Submit(const Submission& submission, ReplySink sink);
  void CloseIdle();

 private:
  // The dispatch's channel and sequence, the model, and whether that is decoupled.
  using Key = std::tuple<uint64_t, std::optional<SequenceId>, std::string, bool>;

  Task SendAlone(const Submission& submission, ReplySink sink);
  std::shared_ptr<Channel> Open(const Submission& submission, Duration linger, Task on_closed);

  Scheduler& scheduler_;
  GrpcClient& client_;
  std::map<Key, std::shared_ptr<Channel>> channels_;
  // By model.
  std::map<std::string, std::weak_ptr<StartOrder>> last_starts_;
};

}  // namespace tensorlease::daemon
