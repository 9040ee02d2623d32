// One stream to Triton, and the requests on it. Triton submits them in order, which separate calls
// do not promise. They are to one model, since Triton cannot mix decoupled and plain replies.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "upstream/grpc/quiet_cancel.h"
#include "upstream/submission.h"

namespace tensorlease::daemon {

// Keeps a sequence's start from overtaking an earlier, larger start on another stream, and taking
// the slot that the earlier one should get.
struct StartOrder {
  StartOrder() = default;
  StartOrder(const StartOrder&) = delete;
  StartOrder& operator=(const StartOrder&) = delete;
  ~StartOrder() { write_next(); }

  Task write_next = [] {};
};

class Channel : public std::enable_shared_from_this<Channel> {
 public:
  // It closes once it has had no request for `linger`. `on_closed` runs when it takes no more.
  Channel(Scheduler& scheduler, std::shared_ptr<GrpcStream> stream, Duration linger,
          Task on_closed);

  bool HasRequest(const std::string& id) const { return by_id_.contains(id); }

  // Returns a task that abandons the request. It drops further responses, and cancels the stream at
  // a safe moment unless the request ends first. For a decoupled model that also fails the stream's
  // other requests. `last_start` refers to the model's latest start until that has been written.
  Task Submit(const Submission& submission, ReplySink sink,
              std::weak_ptr<StartOrder>* last_start = nullptr);

  void CloseIfIdle();

 private:
  struct Call {
    uint64_t number = 0;
    std::string callers_id;
    std::string id;
    ReplySink sink;
    // Unset while a worker is encoding it, and once it has been written.
    std::optional<GrpcMessage> message;
    bool follows_start = false;
    std::shared_ptr<StartOrder> start;
    bool is_written = false;
    bool is_stopped = false;
    // Its last response has come, and has yet to be taken.
    bool has_ended = false;
    bool ends_sequence = false;
    std::optional<Error> first_error;
  };
  using CallPtr = std::shared_ptr<Call>;

  void FollowStart(const CallPtr& call, std::weak_ptr<StartOrder>& last, size_t bytes);
  void Write();
  void Read();
  void Resume();
  void OnRead(std::optional<GrpcMessage> bytes);
  CallPtr FindCall(const std::string& id) const;
  void OnMessage(inference::ModelStreamInferResponse message);
  void ConcludeSoon(const CallPtr& call);
  void Conclude(const CallPtr& call, TritonReply reply);
  void Stop(const CallPtr& call);
  void ReviewStop();
  void TakeNoMore();
  void FailAll();

  Scheduler& scheduler_;
  std::shared_ptr<GrpcStream> stream_;
  Duration linger_;
  // Null once the channel accepts no more requests.
  Task on_closed_;
  // The open calls. Those with one id are in order.
  std::multimap<std::string, CallPtr> by_id_;
  std::deque<CallPtr> unwritten_;
  // Counts the workers that are encoding requests, and the wait for the final status. No call may
  // fail until it is zero.
  size_t unfinished_ = 0;
  size_t stopped_ = 0;
  uint64_t calls_made_ = 0;
  bool is_decoupled_ = false;
  bool has_begun_ = false;
  bool is_writing_ = false;
  // Keeps the channel alive while reading is paused.
  std::shared_ptr<Channel> paused_;
  uint64_t pauses_ = 0;
  std::optional<QuietCancel> stopping_;
  Timer idle_timer_;
  std::optional<GrpcStatus> ended_;
};

}  // namespace tensorlease::daemon
