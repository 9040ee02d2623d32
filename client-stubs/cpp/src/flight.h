// One request to a model, from sending it until it has settled. A plain call, a Future and a
// Stream are the same flight, read in three ways.
//
// A flight holds the leases that its request names, and pins their ranges. If the request is
// abandoned, the caller gets its error at once, and the holds and pins move to a Settle call. So
// neither the pool, nor a ring, nor the caller can reuse memory that Triton may still touch.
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

#include "draft.h"
#include "session.h"

namespace tensorlease::internal {

class Flight : public std::enable_shared_from_this<Flight> {
 public:
  static Result Run(Draft draft);
  static Future Start(std::shared_ptr<Connection> connection, Draft draft);
  static Stream StartStream(std::shared_ptr<Connection> connection, Draft draft,
                            std::uint32_t window);

  // A window of 0 makes a unary request.
  Flight(Draft&& draft, std::uint32_t window) : draft_(std::move(draft)), window_(window) {}

  bool Wait(Deadline deadline);
  // None once all results were taken.
  std::optional<Result> Next();
  void Cancel();

 private:
  Session& session() const { return *draft_.session; }
  bool streaming() const { return window_ > 0; }

  void Launch(bool directly);
  void Claim();
  Request Stamp();
  bool SendDirectly();
  void Send();

  void OnFrame(v1::Frame& frame);
  void OnReply(const std::string& bytes);
  Result ReadReply(const std::string& bytes);
  void OnError(const v1::Error& error);
  void Resend();
  void Unpin();
  void Finish(std::optional<Result> result, std::optional<Error> error);

  // Used by one thread at a time: the caller's until the request is sent, then the reader's.
  Draft draft_;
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

// What a Future or a Stream has.
struct FlightHandle {
  FlightHandle(std::shared_ptr<Connection> connection, std::shared_ptr<Flight> flight,
               bool cancel_when_dropped)
      : connection(std::move(connection)),
        flight(std::move(flight)),
        cancel_when_dropped(cancel_when_dropped) {}
  FlightHandle(const FlightHandle&) = delete;
  FlightHandle& operator=(const FlightHandle&) = delete;
  ~FlightHandle();

  std::shared_ptr<Connection> connection;
  std::shared_ptr<Flight> flight;
  bool cancel_when_dropped;
};

}  // namespace tensorlease::internal
