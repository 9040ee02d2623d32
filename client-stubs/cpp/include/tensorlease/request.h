// What goes into a request, and what comes back.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "tensorlease/handle.h"
#include "tensorlease/tensor.h"

namespace tensorlease {

// Any std::chrono duration converts to it.
using Duration = std::chrono::duration<double>;
inline constexpr Duration kForever = Duration::max();

using Tensors = std::map<std::string, Tensor, std::less<>>;

using Parameter = std::variant<bool, std::int64_t, double, std::string>;
using Parameters = std::map<std::string, Parameter, std::less<>>;
using Headers = std::map<std::string, std::string, std::less<>>;

struct RequestedOutput {
  std::string name{};
  // Returns this many top classes, as strings "score:index[:label]", in place of the tensor.
  std::uint32_t classification = 0;
  // Where to write the output: a tensor in one of this client's leases, at least as large. It may
  // overlap an input, at the cost of a copy.
  Tensor into{};
};

struct InferOptions {
  // Limits the whole call. A request that has reached Triton keeps running, and its memory is not
  // reused until it has settled. If the daemon is frozen, the call throws 50 ms late.
  Duration timeout = kForever;
  // Cancels the request when a stop is requested. Its memory is protected as after a timeout.
  std::stop_token cancel{};
  // Default: all, or all that the layout has.
  std::vector<RequestedOutput> outputs{};
  // Allows any number of rows, which must be independent of each other. The daemon runs them in
  // batches that the model accepts, and joins the outputs in order. Not for sequences or streams.
  bool split = false;

  // Triton's request id, for its logs and traces.
  std::string id{};
  // Triton's priority level; 1 is the highest. Default: the model's.
  std::uint64_t priority = 0;
  // The longest wait in the daemon's queue, and in Triton's if the model allows.
  Duration queue_timeout = kForever;
  // For the model.
  Parameters parameters{};
  // Sent to Triton as HTTP or gRPC headers.
  Headers headers{};
  // W3C trace context, passed to Triton.
  std::string traceparent{};
  std::string tracestate{};

  // With tensors on a GPU, the cudaStream_t or CUstream whose work must finish before Triton may
  // touch them. Default: the default stream.
  void* cuda_stream = nullptr;
  // For a step of a Sequence: this step is its last.
  bool sequence_end = false;
  // For a Stream: how many results may wait unread before the daemon holds the rest back.
  std::uint32_t window = 32;
};

struct Result {
  // An output that the model left out is absent.
  Tensors outputs;
  // From the model.
  Parameters parameters;
  std::string id;
  // The version of the model that ran.
  std::string version;

  // Throws kTensorUnknown if the output is absent.
  Tensor operator[](std::string_view name) const;
};

// A request in flight. It completes whether or not anyone waits, and dropping it does not cancel
// it. Beyond about 3,000 futures and streams, requests are queued in the client.
class Future : public internal::Handle<internal::RequestHandle> {
 public:
  using Handle::Handle;

  // Waits up to `timeout`, and returns whether Get would return at once.
  bool Wait(Duration timeout = kForever) const;
  // Waits for the result and returns it, or throws the request's error. Call it only once.
  Result Get() const;
  // Makes Get throw kCancelled, unless the answer is already on its way.
  void Cancel() const;
};

// The results of one request to a decoupled model, in order. Dropping it cancels the request.
class Stream : public internal::Handle<internal::RequestHandle> {
 public:
  class Iterator;
  using Handle::Handle;

  // Waits up to `timeout`, and returns whether Next would return at once.
  bool Wait(Duration timeout = kForever) const;
  // Waits for the next result, and returns nullopt at the end. An error is thrown after the results
  // that came before it.
  std::optional<Result> Next() const;
  // Stops the model. Next gives the results that have arrived, and then throws kCancelled.
  void Cancel() const;

  Iterator begin() const;
  static std::default_sentinel_t end() { return {}; }
};

class Stream::Iterator {
 public:
  using value_type = Result;
  using difference_type = std::ptrdiff_t;

  explicit Iterator(const Stream& stream) : stream_(&stream), current_(stream.Next()) {}

  const Result& operator*() const { return current_.value(); }
  Iterator& operator++() {
    current_ = stream_->Next();
    return *this;
  }
  void operator++(int) { ++*this; }
  bool operator==(std::default_sentinel_t /*end*/) const { return !current_; }

 private:
  const Stream* stream_;
  std::optional<Result> current_;
};

inline Stream::Iterator Stream::begin() const {
  return Iterator(*this);
}

}  // namespace tensorlease
