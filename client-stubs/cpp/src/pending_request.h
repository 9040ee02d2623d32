// One request to a model, from sending it until it has settled. A plain call, a Future and a
// Stream are the same request, read in three ways.
//
// It holds the leases that its message names, and pins their ranges. If the request is
// abandoned, the caller gets its error at once, and the holds and pins move to a Settle call. So
// neither the cache, nor a ring, nor the caller can reuse memory that Triton may still touch.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>

#include "request_builder.h"
#include "session_keeper.h"

namespace tensorlease::internal {

class PendingRequest : public std::enable_shared_from_this<PendingRequest> {
 public:
  static Result Run(RequestBuilder request);
  static Future Start(std::shared_ptr<SessionKeeper> keeper, RequestBuilder request);
  static Stream StartStream(std::shared_ptr<SessionKeeper> keeper, RequestBuilder request,
                            std::uint32_t window);

  // A window of 0 makes a unary request.
  PendingRequest(RequestBuilder&& request, std::uint32_t window)
      : request_(std::move(request)), window_(window) {}

  bool Wait(Deadline deadline);
  // None once all results were taken.
  std::optional<Result> Next();
  void Cancel();

 private:
  Session& session() const { return *request_.session; }
  bool streaming() const { return window_ > 0; }

  void Launch(bool directly);
  void Claim();
  Request Stamp();
  bool SendDirectly();
  void Send();

  void OnFrame(v1::Frame& frame);
  void OnReply(const std::string& bytes);
  void OnError(const v1::Error& error);
  void Unpin();
  void Finish(std::optional<Result> result, std::optional<Error> error);

  // Used by one thread at a time: the caller's until the request is sent, then the reader's.
  RequestBuilder request_;
  const std::uint32_t window_;
  // Names the request's pins.
  std::uint64_t ticket_ = 0;

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::uint64_t call_ = 0;
  bool cancelled_ = false;
  std::list<Result> results_;
  std::uint32_t credit_owed_ = 0;
  bool finished_ = false;
  std::optional<Error> error_;

  std::optional<std::stop_callback<std::function<void()>>> on_stop_;
};

// Turns a reply into tensors, and notes the room that they wanted.
Result ReadResult(const RequestBuilder& request, const std::string& reply, bool streaming);

// Takes over the leases and pins of a request that was abandoned, until the daemon says that it has
// settled. `ticket` names its pins, and `number` is the one that it was sent with.
void UnpinOnceSettled(Session& session, std::uint64_t ticket, std::uint64_t number,
                      RequestMemory memory);

// What a Future or a Stream has.
struct RequestHandle {
  RequestHandle(std::shared_ptr<SessionKeeper> keeper, std::shared_ptr<PendingRequest> pending,
                bool cancel_when_dropped)
      : keeper(std::move(keeper)),
        pending(std::move(pending)),
        cancel_when_dropped(cancel_when_dropped) {}
  RequestHandle(const RequestHandle&) = delete;
  RequestHandle& operator=(const RequestHandle&) = delete;
  ~RequestHandle();

  std::shared_ptr<SessionKeeper> keeper;
  std::shared_ptr<PendingRequest> pending;
  bool cancel_when_dropped;
};

}  // namespace tensorlease::internal
