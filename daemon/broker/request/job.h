// What an API hands to the broker. The job says what a request holds and how long it may wait. The
// payload is the request itself, which the broker does not read.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "broker/lease/region.h"
#include "broker/model.h"
#include "broker/request/reply_pacer.h"

namespace tensorlease::daemon {

class Request;

// Requests that reach the upstream in the order in which they arrived.
using SendOrder = std::list<Request*>;

struct Job {
  // Both point into the payload.
  struct Slice {
    const std::string* tensor;
    const v1::Slice* slice;
    Access access;
  };

  struct Step {
    v1::Sequence sequence;
    bool start = false;
    bool start_if_closed = false;
    bool end = false;
    // The number of a request that must have run.
    uint64_t previous = 0;
    // Applies Triton's own rules: a start restarts an open sequence, steps continue after a refused
    // one, the sequence need not be ended, and a stateless model ignores it.
    bool lenient = false;
  };

  std::string session;
  std::string model;
  std::string version;
  // As in v1::InferRequest.
  uint64_t number = 0;
  uint64_t priority = 0;
  uint64_t timeout_us = 0;
  uint64_t queue_timeout_us = 0;
  std::vector<Slice> slices;
  std::optional<Step> step;
  std::shared_ptr<SendOrder> order;
  // The pacer of the caller's connection.
  std::shared_ptr<ReplyPacer> pacer;
  // The caller's name for it, for the log. It points into the payload.
  std::string_view id;
};

// What the broker must know of a request that has been checked against its model.
struct Plan {
  // The model may answer any number of times.
  bool streams = false;
  // Roughly what the reply holds inline. Unset if all outputs go to slices.
  std::optional<uint64_t> reply_bytes;
  // Whether the model's declaration leaves the reply's size unbounded.
  bool reply_size_is_open = false;
  // Whether the reply can be left in the upstream, which needs one reply on a call of its own.
  bool may_defer_reply = false;
  // Requests on one channel reach the upstream in order, without waiting for each other's answers.
  // With 0, the request has a call of its own.
  uint64_t channel = 0;
  // Prefer a separate call to the channel, as long as the sequence's steps have not overlapped.
  bool channel_is_optional = false;
  // The staging memory that it could use for its inputs and, after those, for its outputs.
  uint64_t staged_input_bytes = 0;
  uint64_t staged_output_bytes = 0;
  // For a step: the request that would end the sequence after it.
  v1::InferRequest ending;
};

// What the broker has decided by the time that a request goes.
struct Dispatch {
  std::map<LeaseId, std::string> region_names;
  std::optional<SequenceId> sequence_id;
  bool sequence_start = false;
  // Set if the request's sequence keeps it to a version.
  std::string version;
  uint64_t channel = 0;
  // Whether it is a step on a stateful model. Each such sequence has its own channels.
  bool is_step = false;
  // The reply is left with the upstream until OnReplyReady asks for it.
  bool defers_reply = false;
  // The last two pins hold the staging memory that the plan asked for.
  bool is_staged = false;
};

// What the broker learns from a reply.
struct Receipt {
  std::string version;
  uint64_t inline_bytes = 0;
  // The size of all outputs, including those in slices.
  uint64_t output_bytes = 0;
};

class SendObserver {
 public:
  virtual ~SendObserver() = default;
  // The upstream has the request.
  virtual void OnSent() = 0;
  virtual void OnReplyReady(Task read) = 0;
  // A response has arrived on a stream. Call the result instead of `more` to ask for the next.
  virtual Task OnPart(uint64_t inline_bytes, Task more) = 0;
  // An error has its outcome, and `settled` is false if the call broke. REGISTRATION_FAILED means
  // that the upstream did not know a region.
  virtual void OnReply(Result<Receipt> reply) = 0;
};

// The broker calls Check, Prepare, Send and Finish in order, and repeats Send once if the upstream
// did not know a region. Each may call back before it returns. The pins and the dispatch stay
// unchanged until it has called back.
class Payload {
 public:
  using Pins = std::vector<Pin>;

  virtual ~Payload() = default;

  // Finds the model. It touches no memory, so the broker need not wait for it.
  virtual void Check(Done<std::shared_ptr<const Model>> done) = 0;
  virtual void Prepare(const Pins& pins, Done<Plan> done) = 0;
  virtual void Send(const Pins& pins, const Dispatch& dispatch,
                    std::shared_ptr<SendObserver> observer) = 0;
  // Places the outputs and answers the caller, unless that fails. `session` may be null.
  virtual void Finish(const Pins& pins, const std::shared_ptr<Session>& session, Done<> done) = 0;

  // Answers the caller in place of Finish. It may come at any time, once.
  virtual void Fail(Error error) = 0;
  // Cancels the upstream's call, where that is safe.
  virtual void Stop() = 0;
};

}  // namespace tensorlease::daemon
