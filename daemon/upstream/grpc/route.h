// Inference over Triton's gRPC port. A request has a call of its own, or shares a channel: there is
// one for each sequence, and one for each caller's stream and model.
#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "upstream/submission.h"

namespace tensorlease::daemon {

class Channel;
class Triton;
struct StartOrder;

class GrpcRoute {
 public:
  explicit GrpcRoute(Triton& triton) : triton_(triton) {}

  // Returns a task that cancels the request, or null where that cannot be done safely.
  Task Submit(const Submission& submission, ReplySink sink);
  void CloseIdle();

 private:
  // The dispatch's channel and sequence, the model, and whether that is decoupled.
  using Key = std::tuple<uint64_t, std::optional<SequenceId>, std::string, bool>;

  Task SendAlone(const Submission& submission, ReplySink sink);
  Task SendOnChannel(const Submission& submission, ReplySink sink);

  Triton& triton_;
  std::map<Key, std::shared_ptr<Channel>> channels_;
  // By model.
  std::map<std::string, std::weak_ptr<StartOrder>> last_starts_;
};

}  // namespace tensorlease::daemon
