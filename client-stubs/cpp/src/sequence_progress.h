// What is known of one sequence's steps, and which caller may make the next.
//
// If a step does not run, all later ones fail, since the model's state would silently miss it. The
// exception is a step that threw to its caller while no other was waiting, which may be retried.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>

#include "deadline.h"
#include "request_builder.h"
#include "tensorlease/error.h"
#include "tensorlease/sequence.h"

namespace tensorlease::internal {

// Steps in flight share it, so it owns nothing that would keep the session open.
class SequenceProgress : public std::enable_shared_from_this<SequenceProgress> {
  // For each waiting caller, the error that its step must fail with, if any.
  using Callers = std::list<std::optional<Error>>;

 public:
  // One caller's turn to make a step. Callers get theirs in the order in which they came.
  class Turn {
   public:
    // Throws on a timeout or a cancel, and if the sequence is closed or has missed a step.
    Turn(SequenceProgress& progress, Deadline deadline, const std::stop_token& cancel);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { Leave(); }

    // For a step that throws to its caller.
    void Fail(const Error& error);
    // For one that was sent, and whose caller does not wait for it.
    void LeaveInFlight();

   private:
    void Leave();

    SequenceProgress& progress_;
    Callers::iterator place_;
    bool queued_ = false;
  };

  explicit SequenceProgress(const SequenceOptions& options)
      : shared_(options.shared), begun_(!options.start) {}

  // Makes a request the next step, or throws. The caller has the turn.
  void AddStep(RequestBuilder& request);

  // For a shared sequence in a new session, where the numbers of earlier steps mean nothing.
  void ForgetNumbers();

  // Whether any step has run, or may.
  bool HasBegun();
  // Whether the daemon may have the sequence open, or soon will.
  bool NeedsEnd();

  // Refuses new callers, and waits for earlier ones. If the deadline passes first, it returns
  // false, and the last of those callers runs `when_idle`.
  bool Close(Deadline deadline, std::function<void()> when_idle);
  // Says whether the caller is to send the end.
  bool ClaimEnd();
  void NoteEndAnswered(const v1::Frame& frame);
  // Waits for the answer to the end. Returns none if the end may be behind an abandoned step.
  std::optional<v1::Frame> AwaitEnd();

 private:
  struct Step {
    bool last = false;
    std::uint64_t number = 0;
    // Whether its caller returned without waiting for the answer.
    bool unawaited = false;
    std::optional<Error> why_not_run{};
  };

  void Finish(Step& step, const std::optional<Error>& error);
  // These need `mutex_`.
  void Count(const Step& step);
  bool MayBeOpen() const;
  void NoteIfGivenUp(const Error& error);
  void FailCallersFrom(Callers::iterator first, const Error& cause);

  const bool shared_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  // The first has the turn, and `latest_` is its step.
  Callers callers_;
  std::shared_ptr<Step> latest_;
  std::function<void()> when_idle_;

  int in_flight_ = 0;
  // The numbers of the last step that counts, and of the last that is known to have run.
  std::uint64_t last_sent_ = 0;
  std::uint64_t last_ran_ = 0;
  bool begun_;
  // Whether a step has timed out or was cancelled, and none has been answered as run since.
  bool given_up_ = false;
  // What every new step fails with, once one was missed.
  std::optional<Error> missed_;

  bool last_step_made_ = false;
  bool closed_ = false;
  // Whether the last step has run, or the end was sent.
  bool over_ = false;
  std::optional<v1::Frame> end_answer_;
};

}  // namespace tensorlease::internal
