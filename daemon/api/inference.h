// The way of one request to Triton and back. inference.cc has its steps in order, and each API adds
// how it checks a request and answers its client. Between the steps, the broker's Request decides
// whether and when the next may begin.
#pragma once

#include <memory>
#include <optional>

#include "api/copying.h"
#include "api/placing.h"
#include "api/transport/call.h"

namespace tensorlease::daemon {

class Inference : public Payload, public std::enable_shared_from_this<Inference> {
 public:
  Inference(const Inference&) = delete;
  Inference& operator=(const Inference&) = delete;
  ~Inference() override;

  void Check(std::shared_ptr<Request> request) final;
  void Send() final;
  void Finish() final;
  void Stop() final;

 protected:
  using FoundModel = Result<std::shared_ptr<const Model>>;

  Inference(ApiContext& context, v1::InferRequest&& request)
      : context_(context), request_(std::move(request)) {}

  // Builds the broker's job from `request_`.
  Job MakeJob(const Call& call) const;
  Plan MakePlan() const;
  // Moves the outputs that came inline to the slices that `placing_` finds for them.
  Transfers PlaceOutputs();

  // Runs the transfers, and then `next`. If they fail, so does the request.
  void FinishAfter(Transfers transfers, auto next) {
    transfers.Run([self = shared_from_this(), next = std::move(next)](const Result<>& done) {
      done ? next() : self->broker_request_->OnFinished(done);
    });
  }

  // Decides whether the request may go to this model.
  virtual FoundModel Judge(FoundModel found) const = 0;
  // Fills the staging memory that the plan asked for.
  virtual void Stage(const Pin& /*pin*/, Task filled) { filled(); }
  // Adds what only this API knows, and sends the request. Returns a task that cancels it.
  virtual Task Transmit(Submission submission, ReplySink sink) = 0;
  virtual void AnswerPart(TritonReply part, Task more) = 0;
  // Lets the API correct the error's outcome.
  virtual void NoteError(Error& error) = 0;
  // Answers the caller with `reply_`, whose outputs have their slices, and tells the broker.
  virtual void Answer() = 0;

  ApiContext& context_;
  v1::InferRequest request_;
  // Null until Check. It owns this object until the request has settled.
  std::shared_ptr<Request> broker_request_;
  std::shared_ptr<const Model> model_;
  // Whether the request goes to a decoupled model, as a stream.
  bool streams_ = false;
  Placing placing_;
  TritonReply reply_;
  // Null unless the call to Triton is open, and can be cancelled.
  Task cancel_;

 private:
  void OnFound(FoundModel judged);
  void Submit();
  void OnPart(TritonReply part, Task more);
  void OnDone(TritonReply reply);
  void Report();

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
