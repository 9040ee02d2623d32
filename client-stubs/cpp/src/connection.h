// A session's connection and its thread. It reconnects when the daemon restarts.
//
// Any thread may start calls, which are sent when the CallLimit allows. The connection's thread
// passes each frame to its call's handler, so futures complete and events arrive while the app is
// idle. It also enforces deadlines, in case the daemon is frozen.
//
// Sending never blocks. Bytes that the socket does not accept wait in an outbox, and further calls
// wait in the CallLimit. Otherwise this thread and the daemon could each wait for the other to
// read.
//
// Calls are sent from Admit until the daemon shuts down or refuses one. They are then held while
// the thread connects to the next daemon and the connection's owner resumes the session.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <thread>

#include "call_limit.h"
#include "deadline.h"
#include "fork.h"
#include "frames.h"
#include "socket.h"

namespace tensorlease::internal {

// Between attempts to reach a daemon.
inline constexpr Duration kRetryPause = std::chrono::milliseconds(50);

class Connection {
 public:
  // All run on the connection's thread.
  struct Hooks {
    std::function<void()> disconnected;
    std::function<void()> reconnected;
  };

  Connection(std::string path, Duration reconnect_wait, Hooks hooks);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  // Returns the call's number. If it throws, nothing was sent.
  std::uint64_t Start(Request request, Handler handler, CallOptions options = {});
  // Sends a Release, at least once. It works after End and Stop too.
  void Release(Request request);
  // After Stop no thread reads, so this briefly waits for the daemon to answer the Releases.
  void DrainIfStopped();
  // Whether the calling thread is some connection's, rather than the program's.
  static bool OnOwnThread();
  void Cancel(std::uint64_t number);
  void Credit(std::uint64_t number, std::uint32_t credit);
  // How many calls of that kind have not had their last frame.
  std::size_t Count(CallKind kind);

  // Waits until calls can be sent. If that takes too long, throws the error that a call would get.
  void AwaitAdmission(Deadline deadline, const std::stop_token& cancel);

  // Has the connection's thread run `action` at that time. There is one alarm.
  void SetAlarm(Deadline time, std::function<void()> action);

  // These three are for handlers.
  void Admit();
  void Hold();
  // Fails the calls that are held and all later ones, and dials no more.
  void End(const Error& cause);

  // Drops the socket. Unless the connection has ended or stopped, it dials again.
  void HangUp();
  // Stops the thread, cancels and fails the open calls, and briefly waits for the daemon's answers.
  void Stop();

 private:
  // These need `mutex_`.
  Call* NextToSend();
  void Send(Call& call, std::string_view bytes);
  void Post(std::string_view bytes);
  void Flush();
  void KeepForNextDaemon(Call& call);
  void CheckBy(Deadline time);
  bool IsForNextDaemon(const Call& call, const v1::Frame& frame) const;
  std::optional<Error> WhyGiveUp(const Call& call) const;
  bool GiveUpIfOverdue(Call& call, Failures& failures);

  void Wake();
  void Serve();
  Deadline RunAlarm();
  Deadline GiveUpOverdue();
  Deadline Redial();
  void SendWaiting();
  void Turn(Deadline until);
  void Dispatch(v1::Frame& frame);
  void Break(const Error& cause);
  void Drain();

  const std::string path_;
  const Duration reconnect_wait_;
  const Hooks hooks_;
  Descriptor wakeup_;
  std::atomic<std::uint64_t> next_call_ = 1;
  std::atomic<bool> stopping_ = false;
  // Only the thread uses this.
  Deadline next_dial_;

  std::mutex mutex_;
  // Null between daemons. Only the reader changes it, so it may use it without the mutex.
  std::unique_ptr<Socket> socket_;
  CallLimit calls_;
  // No call expires before this. It is not updated when calls end, which saves waking the thread.
  Deadline next_check_;
  std::string outbox_;
  std::size_t outbox_sent_ = 0;
  // The bytes that this connection was given, and those that its socket took.
  std::uint64_t posted_ = 0;
  std::uint64_t written_ = 0;
  bool admitted_ = false;
  bool ever_admitted_ = false;
  std::condition_variable_any admission_;
  // Why no call can be started, if that is the case.
  std::optional<Error> refusal_;
  bool stopped_ = false;
  Deadline alarm_;
  std::function<void()> on_alarm_;

  // After Stop, callers take turns to read from the socket.
  std::mutex drain_mutex_;
  std::thread thread_;
};

}  // namespace tensorlease::internal
