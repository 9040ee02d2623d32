// The connection that a session lives on, with the thread that reads it.
//
// Any thread starts calls, and they reach the daemon in that order. The lane's thread gives each
// frame to its call's handler, so futures complete and events are heard while the app is idle.
// Sending never blocks: what the socket will not take waits in an outbox. Otherwise the thread
// could wait for a daemon that has stopped reading because the thread has.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <unordered_map>

#include "deadline.h"
#include "fork.h"
#include "frames.h"
#include "socket.h"

namespace tensorlease::internal {

class Lane {
 public:
  // Gets each frame of a call, and always a last one. It must neither block nor throw.
  using Handler = std::function<void(v1::Frame&)>;

  explicit Lane(const std::string& path);
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane();

  // Both return the call's number, and throw if nothing was sent. A window of 0 is unlimited.
  std::uint64_t Start(std::string_view method, const Message& request, Handler handler);
  std::uint64_t StartStream(std::string_view method, const Message& request, std::uint32_t window,
                            Handler handler);
  void Cancel(std::uint64_t call);
  void Credit(std::uint64_t call, std::uint32_t credit);

  // Throws if no call can be started any more.
  void CheckOpen();

  // Has the lane's thread run `ring` at that time. There is one alarm.
  void SetAlarm(Deadline time, std::function<void()> ring);

  // Stops the thread, cancels and fails the open calls, and briefly waits for the daemon to agree.
  void Stop();
  // Makes a call that nobody awaits. Unlike the others it works after Stop too, and then blocks.
  void Notify(std::string_view method, const Message& request);
  void Shutdown() { socket_.Shutdown(); }

 private:
  struct Call {
    // Null if nobody wants its frames.
    std::shared_ptr<Handler> handler;
    bool streaming = false;
  };

  std::uint64_t Open(std::string_view method, const Message& request, std::uint32_t window,
                     Call call);
  void Post(std::string_view bytes);
  void Flush();
  void Wake();

  void Serve();
  void Turn(Deadline until);
  void Dispatch(v1::Frame& frame);
  void Break(const Error& cause);
  void Drain();

  Socket socket_;
  Descriptor wakeup_;
  std::atomic<std::uint64_t> next_call_ = 1;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> broken_ = false;

  std::mutex mutex_;
  std::unordered_map<std::uint64_t, Call> calls_;
  std::string outbox_;
  std::size_t outbox_sent_ = 0;
  // Why no call can be started, once that is so.
  std::optional<Error> refusal_;
  bool stopped_ = false;
  Deadline alarm_;
  std::function<void()> ring_;

  // After Stop, callers take turns at the thread's job.
  std::mutex drain_mutex_;
  std::thread thread_;
};

}  // namespace tensorlease::internal
