#include "simulated_payload.h"

#include <functional>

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

void SimulatedPayload::Check(std::shared_ptr<Request> request) {
  request_ = std::move(request);
  upstream_.FindModel(model_, std::bind_front(&Request::OnChecked, request_));
}

void SimulatedPayload::Prepare() {
  AfterWorker([this, request = request_] {
    request->OnPrepared(
        Plan{.streams = model_ == "decoupled", .reply_bytes = 1, .channel = script_.channel});
  });
}

void SimulatedPayload::Send() {
  AfterWorker([this, observer = request_] {
    const Dispatch& dispatch = observer->GetDispatch();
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
    request.done = [observer, streams = model_ == "decoupled"](const Result<>& reply) {
      if (reply && streams) {
        observer->OnPart(1, [] {})();
      }
      observer->OnReply(reply.map([] { return Receipt(); }));
    };
    cancel_ = upstream_.Infer(std::move(request), dispatch);
    observer->OnSent();
  });
}

void SimulatedPayload::Finish() {
  AfterWorker([this, request = request_] {
    if (!has_failed_) {
      answer_({});
    }
    request->OnFinished({});
  });
}

void SimulatedPayload::Fail(Error error) {
  has_failed_ = true;
  answer_(Failure(std::move(error)));
}

void SimulatedPayload::Stop() {
  cancel_();
}

void SimulatedPayload::AfterWorker(Task then) {
  if (script_.takes_workers) {
    upstream_.Events().push_back(std::move(then));
  } else {
    then();
  }
}

}  // namespace tensorlease::daemon
