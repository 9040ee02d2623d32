#include "simulated_payload.h"

namespace tensorlease::daemon {

std::weak_ptr<Request> SimulatedPayload::Submit(Broker& broker, SimulatedUpstream& upstream,
                                                const Caller& caller, Job job, Script script,
                                                Done<> answer) {
  const auto payload =
      std::make_shared<SimulatedPayload>(upstream, job, std::move(script), std::move(answer));
  for (const auto& [slice, access] : payload->script_.slices) {
    job.slices.push_back({.tensor = &payload->script_.id, .slice = &slice, .access = access});
  }
  return broker.Submit(caller, std::move(job), payload);
}

SimulatedPayload::SimulatedPayload(SimulatedUpstream& upstream, const Job& job, Script script,
                                   Done<> answer)
    : upstream_(upstream),
      model_(job.model),
      ends_(job.step && job.step->end),
      script_(std::move(script)),
      answer_(std::move(answer)) {}

void SimulatedPayload::Start(std::shared_ptr<Request> request) {
  request_ = std::move(request);
  upstream_.FindModel(model_, [this, self = shared_from_this()](const auto& model) {
    if (request_->TakeModel(model)) {
      AfterWorker([this] {
        request_->SendInTurn(
            Plan{.streams = model_ == "decoupled", .reply_bytes = 1, .channel = script_.channel});
      });
    }
  });
}

void SimulatedPayload::Send() {
  AfterWorker([this] {
    const Dispatch& dispatch = request_->GetDispatch();
    SimulatedUpstream::Request request = {.id = script_.id, .ends = ends_};
    for (const auto& [slice, access] : script_.slices) {
      // A region without a name is copied.
      const auto name = dispatch.region_names.find(LeaseId{slice.lease_id()});
      if (name != dispatch.region_names.end()) {
        request.touches.push_back({.region_name = name->second,
                                   .range = {slice.offset(), slice.byte_size()},
                                   .writes = access == Access::kWrite});
      }
    }
    request.done = [this, self = shared_from_this()](const Result<>& reply) {
      if (reply && model_ == "decoupled") {
        request_->TakePart(1, [] {})();
      }
      if (request_->TakeReply(reply.map([] { return Receipt(); }))) {
        AfterWorker([this] {
          answer_({});
          request_->Finish();
        });
      }
    };
    cancel_ = upstream_.Infer(std::move(request), dispatch);
    request_->NoteSent();
  });
}

void SimulatedPayload::Fail(Error error) {
  answer_(Failure(std::move(error)));
}

void SimulatedPayload::Stop() {
  cancel_();
}

void SimulatedPayload::AfterWorker(Task then) {
  Task step = [self = shared_from_this(), then = std::move(then)]() mutable {
    if (self->request_->MayGoOn({})) {
      then();
    }
  };
  if (script_.takes_workers) {
    upstream_.Events().push_back(std::move(step));
  } else {
    step();
  }
}

}  // namespace tensorlease::daemon
