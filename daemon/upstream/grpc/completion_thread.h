// Brings gRPC's completions to the loop, so that code which uses gRPC needs no locks either.
#pragma once

#include <grpcpp/completion_queue.h>

#include <functional>
#include <memory>
#include <thread>

#include "base/loop.h"

namespace tensorlease::daemon {

// Runs on the loop when an operation completes, with whether it succeeded.
using Completion = Function<void(bool)>;

// The tag to start an operation with. It deletes itself when it has run.
inline Completion* Tag(Completion completion) {
  return new Completion(std::move(completion));
}

class CompletionThread {
 public:
  explicit CompletionThread(Loop& loop) : thread_([this, &loop] { Relay(loop); }) {}
  CompletionThread(const CompletionThread&) = delete;
  CompletionThread& operator=(const CompletionThread&) = delete;
  // Waits for the operations that are under way.
  ~CompletionThread() { queue_.Shutdown(); }

  grpc::CompletionQueue* Queue() { return &queue_; }

 private:
  void Relay(Loop& loop) {
    void* tag = nullptr;
    bool succeeded = false;
    while (queue_.Next(&tag, &succeeded)) {
      loop.Post([completion = std::unique_ptr<Completion>(static_cast<Completion*>(tag)),
                 succeeded] { (*completion)(succeeded); });
    }
  }

  grpc::CompletionQueue queue_;
  std::jthread thread_;
};

}  // namespace tensorlease::daemon
