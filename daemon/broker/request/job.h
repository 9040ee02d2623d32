// What an API hands to the broker. The job says what a request holds and how long it may wait. The
// payload is the request itself, which the broker does not read.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "broker/lease/pin.h"
#include "broker/model.h"
#include "broker/request/reply_pacer.h"

namespace tensorlease::daemon {

class Request;

struct Job {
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
  std::vector<TensorSlice> slices;
  std::optional<Step> step;
  // Unless it is 0, requests with this number to one model reach the upstream in order of arrival.
  uint64_t order = 0;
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
  // The staging memory that it could use for its inputs and, after those, for its outputs. Do not
  // ask for any if the client has the session's token, since it could then name that memory.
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
  // The reply is left with the upstream until ReadWhenRoom asks for it.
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

// The payload does a request's work, and asks its Request before each step.
class Payload {
 public:
  virtual ~Payload() = default;

  // The job has been admitted.
  virtual void Start(std::shared_ptr<Request> request) = 0;
  // Follows Request::SendInTurn, and comes once more if the upstream did not know a region. The
  // request's pins and dispatch stay unchanged until the reply.
  virtual void Send() = 0;
  // Answers the caller with an error. It may come at any time, once.
  virtual void Fail(Error error) = 0;
  // Cancels the upstream's call, where that is safe.
  virtual void Stop() = 0;
};

}  // namespace tensorlease::daemon
