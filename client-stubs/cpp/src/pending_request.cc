#include "pending_request.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>
#include <vector>

#include "messages.h"

namespace tensorlease::internal {
namespace {

Error CancelledEarly() {
  return Refusal(Reason::kCancelled, "the request was cancelled before it was sent");
}

// Triton accepts no CUDA event, so the caller's GPU work must finish before the request is sent.
void AwaitProducers(const RequestBuilder& request) {
  std::vector<const Gpu*> awaited;
  for (const Hold& hold : request.memory.holds) {
    if (hold->gpu != nullptr && std::ranges::find(awaited, hold->gpu) == awaited.end()) {
      hold->gpu->AwaitStream(request.cuda_stream);
      awaited.push_back(hold->gpu);
    }
  }
}

// An input that lies in a private copy is written to its lease before the request reads it.
std::vector<Access> WithCopyingIn(const RequestMemory& memory) {
  std::vector<Access> accesses = memory.accesses;
  for (Access& access : accesses) {
    access.writes |= std::ranges::any_of(
        memory.holds, [&access](const Hold& hold) { return hold->private_copy.Overlaps(access); });
  }
  return accesses;
}

// Each lease once, though it may be held for several tensors.
std::set<Region*> WithPrivateCopies(const RequestMemory& memory) {
  std::set<Region*> regions;
  for (const Hold& hold : memory.holds) {
    if (hold->private_copy.in_use()) {
      regions.insert(hold.get());
    }
  }
  return regions;
}

}  // namespace

Result PendingRequest::Run(RequestBuilder request) {
  const auto pending = std::make_shared<PendingRequest>(std::move(request), 0);
  pending->Launch(/*directly=*/!pending->request_.in_order);
  return pending->Next().value();
}

Future PendingRequest::Start(std::shared_ptr<SessionKeeper> keeper, RequestBuilder request) {
  auto pending = std::make_shared<PendingRequest>(std::move(request), 0);
  pending->Launch(/*directly=*/false);
  return Future(std::make_shared<RequestHandle>(std::move(keeper), std::move(pending), false));
}

Stream PendingRequest::StartStream(std::shared_ptr<SessionKeeper> keeper, RequestBuilder request,
                                   std::uint32_t window) {
  auto pending = std::make_shared<PendingRequest>(std::move(request), std::max(window, 1U));
  pending->Launch(/*directly=*/false);
  return Stream(std::make_shared<RequestHandle>(std::move(keeper), std::move(pending), true));
}

void PendingRequest::Launch(bool directly) {
  try {
    if (request_.cancel.stop_possible()) {
      on_stop_.emplace(request_.cancel, [this] { Cancel(); });
    }
    Claim();
    if (!directly || !SendDirectly()) {
      Send();
    }
  } catch (const Error& error) {
    Unpin();
    Finish(std::nullopt, error);
    throw;
  }
}

void PendingRequest::Claim() {
  session().connection().AwaitAdmission(request_.deadline, request_.cancel);
  ticket_ = session().NextNumber();
  RequestMemory& memory = request_.memory;
  const std::set<Region*> copied = WithPrivateCopies(memory);
  const std::vector<Access> awaited =
      copied.empty() ? std::vector<Access>() : WithCopyingIn(memory);
  session().pins().Pin(ticket_, memory.accesses, copied.empty() ? memory.accesses : awaited,
                       request_.deadline, request_.cancel);
  for (const RequestMemory::Input& input : std::exchange(memory.inputs_in_place, {})) {
    StateOf(input.tensor)->CheckCurrent();
  }
  AwaitProducers(request_);
  if (!copied.empty()) {
    std::vector<Access> cleared;
    std::ranges::copy_if(awaited, std::back_inserter(cleared), &Access::writes);
    for (Region* region : copied) {
      region->private_copy.CopyToLease(cleared);
    }
  }
  if (request_.rounds) {
    request_.round = ++*request_.rounds;
  }
}

// Sets the fields that differ between attempts.
Request PendingRequest::Stamp() {
  if (request_.cancel.stop_requested()) {
    throw CancelledEarly();
  }
  request_.message.set_timeout_us(request_.deadline.TimeoutUs());
  request_.message.set_number(session().NextNumber());
  if (request_.on_send) {
    request_.on_send(request_.message.number());
  }
  if (streaming()) {
    return Request::InferStream(request_.message, window_, request_.deadline);
  }
  Request request("Infer", request_.message, request_.deadline);
  if (request_.encoded_tensors) {
    request.Append(request_.encoded_tensors->bytes);
  }
  return request;
}

bool PendingRequest::SendDirectly() {
  return session().call_sockets().Call(Stamp(), request_.cancel, [this](v1::Frame& frame) {
    if (request_.order) {
      request_.order->NoteAnswer(frame);
    }
    OnFrame(frame);
  });
}

void PendingRequest::Send() {
  const std::scoped_lock lock(mutex_);
  if (cancelled_) {
    throw CancelledEarly();
  }
  call_ = session().connection().Start(
      Stamp(), [self = shared_from_this()](v1::Frame& frame) { self->OnFrame(frame); },
      {.kind = CallKind::kRequest, .model = request_.message.model(), .order = request_.order});
}

void PendingRequest::OnFrame(v1::Frame& frame) {
  if (frame.has_error()) {
    OnError(frame.error());
  } else if (frame.has_reply()) {
    OnReply(frame.reply());
  } else {
    Unpin();
    Finish(std::nullopt, std::nullopt);
  }
}

void PendingRequest::OnReply(const std::string& bytes) {
  std::optional<Result> result;
  std::optional<Error> failure;
  try {
    result = ReadResult(request_, bytes, streaming());
    for (Region* region : WithPrivateCopies(request_.memory)) {
      region->private_copy.CopyFromLease(request_.memory.accesses);
    }
  } catch (const Error& error) {
    failure = WithOutcome(error, Outcome::kRan);
  }
  if (!streaming()) {
    Unpin();
    Finish(std::move(result), std::move(failure));
    return;
  }
  const std::scoped_lock lock(mutex_);
  if (failure) {
    error_ = std::move(failure);
    session().connection().Cancel(call_);
  } else if (!error_) {
    results_.push_back(std::move(*result));
    arrived_.notify_all();
  }
}

void PendingRequest::OnError(const v1::Error& error) {
  if (error.reason() == v1::REASON_MODEL_CHANGED) {
    session().plans().Forget(request_.message.model());
  }
  if (error.reason() == v1::REASON_LEASE_LOST) {
    for (const Hold& hold : request_.memory.holds) {
      hold->reusable = false;
    }
  }
  // A step is settled even without memory, so that it cannot arrive late.
  if (error.settled() || (request_.memory.holds.empty() && !request_.message.has_sequence())) {
    Unpin();
  } else {
    UnpinOnceSettled(session(), ticket_, request_.message.number(),
                     std::exchange(request_.memory, {}));
  }
  Finish(std::nullopt, FromWire(error));
}

// This runs before the caller gets the result, so that its next request finds the leases cached.
void PendingRequest::Unpin() {
  session().pins().Unpin(ticket_, std::exchange(request_.memory.accesses, {}));
  request_.memory.inputs_in_place.clear();
  request_.memory.holds.clear();
  request_.memory.claim.reset();
}

void PendingRequest::Finish(std::optional<Result> result, std::optional<Error> error) {
  if (request_.on_finish) {
    request_.on_finish(error);
  }
  const std::scoped_lock lock(mutex_);
  if (result) {
    results_.push_back(std::move(*result));
  }
  if (!error_) {
    error_ = std::move(error);
  }
  finished_ = true;
  arrived_.notify_all();
}

bool PendingRequest::Wait(Deadline deadline) {
  session().origin().Check("request");
  std::unique_lock lock(mutex_);
  return arrived_.wait_until(lock, deadline.time(),
                             [this] { return finished_ || !results_.empty(); });
}

std::optional<Result> PendingRequest::Next() {
  session().origin().Check("request");
  std::unique_lock lock(mutex_);
  arrived_.wait(lock, [this] { return finished_ || !results_.empty(); });
  if (results_.empty()) {
    if (error_) {
      throw Error(*error_);
    }
    return std::nullopt;
  }
  Result result = std::move(results_.front());
  results_.pop_front();
  if (streaming() && ++credit_owed_ > window_ / 2) {
    session().connection().Credit(call_, std::exchange(credit_owed_, 0));
  }
  return result;
}

void PendingRequest::Cancel() {
  if (session().origin().inherited()) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  cancelled_ = true;
  session().connection().Cancel(call_);
}

}  // namespace tensorlease::internal
