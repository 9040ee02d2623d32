// The way of one request to Triton and back. inference.cc has its steps in order. Each asks the
// broker's Request whether it may go on, and calls on the request's API for what only that knows.
#pragma once

#include <memory>
#include <optional>

#include "api/context.h"
#include "api/transfers.h"
#include "api/transport/call.h"

namespace tensorlease::daemon {

class Inference : public Payload, public std::enable_shared_from_this<Inference>, Immovable {
 public:
  ~Inference() override;

 protected:
  using FoundModel = Result<std::shared_ptr<const Model>>;

  Inference(ApiContext& context, v1::InferRequest&& request)
      : context_(context), request_(std::move(request)) {}

  // Builds the broker's job from `request_`.
  Job MakeJob(const Call& call) const;
  void Stop() final;

  // Runs the transfers and then `next`, unless they fail or the caller gives up meanwhile.
  void After(Result<Transfers> transfers, auto next) {
    Run(std::move(transfers), [self = shared_from_this(), next](const Result<>& done) {
      if (self->broker_request_->MayGoOn(done)) {
        next();
      }
    });
  }

  // What each API adds, in the order of the calls.

  // Decides whether the request may go to this model.
  virtual FoundModel Judge(FoundModel found) const = 0;
  // Sets `streams_` and `placing_`. Returns what must be read before the plan can be made.
  virtual Transfers Prepare() = 0;
  virtual Result<> AddToPlan(Plan& plan) = 0;
  // Fills the staging memory that the plan asked for.
  virtual void Stage(const Pin& /*pin*/, Task filled) { filled(); }
  // Adds what only this API knows, and sends the request. Returns a task that cancels it.
  virtual Task Transmit(Submission submission, ReplySink sink) = 0;
  virtual void AnswerPart(TritonReply part, Task more) = 0;
  // Sees the reply first, and may correct it.
  virtual void Review(Result<v1::InferResponse>& response) = 0;
  // Answers the caller with `reply_`, whose outputs have their slices, and calls Request::Finish.
  virtual void Answer() = 0;

  ApiContext& context_;
  v1::InferRequest request_;
  // Null until Start. It owns this object until the request has settled.
  std::shared_ptr<Request> broker_request_;
  std::shared_ptr<const Model> model_;
  // Whether the request goes to a decoupled model, as a stream.
  bool streams_ = false;
  // Unset if the outputs stay where Triton puts them.
  std::optional<Placing> placing_;
  TritonReply reply_;
  // Null unless the call to Triton is open, and can be cancelled.
  Task cancel_;

 private:
  void Run(Result<Transfers> transfers, auto then) {
    transfers ? transfers->Run(context_.loop, std::move(then)) : then(Forward(transfers));
  }

  void Start(std::shared_ptr<Request> request) final;
  void OnModel(const FoundModel& judged);
  Result<Plan> MakePlan();
  void Send() final;
  void Submit();
  void OnPart(TritonReply part, Task more);
  void OnReply(TritonReply reply);
  Result<Transfers> PlaceOutputs(v1::InferResponse& response);

  bool IsCopied(const auto& tensor) const;
  Result<Transfers> CopyInputs();
  void CopyPart(TritonReply part, Task more);

  // The model version of a stream's latest response.
  std::string version_;
  // Set if Triton cannot map a region. It is the request with that region's tensors inline.
  std::unique_ptr<v1::InferRequest> copy_;
  Charge copy_charge_;
  // While a worker copies a stream's response, the stream's end waits in `reply_`.
  bool is_copying_part_ = false;
  bool has_early_reply_ = false;
  std::optional<Error> copy_error_;
};

// Abandons the request if its call is abandoned.
void AbandonWith(Call& call, std::weak_ptr<Request> request);

}  // namespace tensorlease::daemon
