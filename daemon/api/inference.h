// Sends a request to Triton once the broker has admitted it, and receives the reply. Both APIs
// share this, and each adds how it checks a request and answers its client.
#pragma once

#include <memory>
#include <optional>

#include "api/copying.h"
#include "api/outputs.h"
#include "api/transport/call.h"
#include "broker/broker.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {

struct InferenceContext {
  Loop& loop;
  Triton& triton;
  Broker& broker;
  const Config& config;
  CopyTotals copies;
  Account read_ahead;
  uint64_t streams_opened = 0;
  // Tracks the models that have returned large inline outputs through Triton's API.
  Declarations large_outputs;
};

class Inference : public Payload, public std::enable_shared_from_this<Inference> {
 public:
  Inference(const Inference&) = delete;
  Inference& operator=(const Inference&) = delete;
  ~Inference() override;

  void Send(const Pins& pins, const Dispatch& dispatch,
            std::shared_ptr<SendObserver> observer) final;
  void Finish(const Pins& pins, const std::shared_ptr<Session>& session, Done<> done) final;
  void Fail(Error error) final;
  void Stop() final;

 protected:
  Inference(InferenceContext& context, v1::InferRequest&& request)
      : context_(context), request_(std::move(request)) {}

  // Builds the broker's job from `request_`.
  Job MakeJob(const Call& call) const;
  Plan MakePlan() const;

  // Fills the staging memory that the plan asked for.
  virtual void Stage(const Pin& /*pin*/, Task filled) { filled(); }
  // Adds what only this API knows, and sends the request. Returns a task that cancels it.
  virtual Task Transmit(Submission submission, ReplySink sink) = 0;
  virtual void AnswerPart(TritonReply part, Task more) = 0;
  // Answers the caller with `reply_`, whose outputs have their slices, and then calls `done`.
  virtual void Answer(const Pins& pins, const std::shared_ptr<Session>& session, Done<> done) = 0;
  virtual void AnswerError(Error error) = 0;
  // Lets the API correct the error's outcome.
  virtual void NoteError(Error& /*error*/) {}

  InferenceContext& context_;
  v1::InferRequest request_;
  std::shared_ptr<const Model> model_;
  // Whether the request goes to a decoupled model, as a stream.
  bool streams_ = false;
  TritonReply reply_;
  // The broker has answered the caller with an error.
  bool has_failed_ = false;
  // Null unless the call to Triton is open, and can be cancelled.
  Task cancel_;

 private:
  void Submit(const Dispatch& dispatch);
  void OnPart(TritonReply part, Task more);
  void OnDone(TritonReply reply);
  void Report();

  std::shared_ptr<SendObserver> observer_;
  std::optional<Copying> copying_;
  // The model version of the latest response.
  std::string version_;
  // A worker is copying a response, so the request is not over even if Triton has finished.
  bool is_copying_part_ = false;
  bool is_done_ = false;
  std::optional<Error> copy_error_;
};

// Abandons the request if its call is abandoned.
void AbandonWith(Call& call, std::weak_ptr<Request> request);

}  // namespace tensorlease::daemon
