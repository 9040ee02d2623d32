#include "flight.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>
#include <vector>

#include "messages.h"
#include "reply.h"
#include "settle.h"

namespace tensorlease::internal {
namespace {

Error CancelledEarly() {
  return Refusal(Reason::kCancelled, "the request was cancelled before it was sent");
}

// Triton takes no event, so the caller's work on the memory must be over before it is asked.
void AwaitProducers(const Draft& draft) {
  std::vector<const Gpu*> awaited;
  for (const Hold& hold : draft.footprint.holds) {
    if (hold->gpu != nullptr && std::ranges::find(awaited, hold->gpu) == awaited.end()) {
      hold->gpu->AwaitStream(draft.cuda_stream);
      awaited.push_back(hold->gpu);
    }
  }
}

// An input that lies in a private copy is written to its lease before the request reads it.
std::vector<Access> WithCopyingIn(const Footprint& footprint) {
  std::vector<Access> accesses = footprint.accesses;
  for (Access& access : accesses) {
    access.writes |= std::ranges::any_of(footprint.holds, [&access](const Hold& hold) {
      return hold->private_copy.Overlaps(access);
    });
  }
  return accesses;
}

// Each lease once, though it may be held for several tensors.
std::set<Region*> WithPrivateCopies(const Footprint& footprint) {
  std::set<Region*> regions;
  for (const Hold& hold : footprint.holds) {
    if (hold->private_copy.in_use()) {
      regions.insert(hold.get());
    }
  }
  return regions;
}

}  // namespace

Result Flight::Run(Draft draft) {
  const auto flight = std::make_shared<Flight>(std::move(draft), 0);
  flight->Launch(/*directly=*/!flight->draft_.in_order);
  return flight->Next().value();
}

Future Flight::Start(std::shared_ptr<Connection> connection, Draft draft) {
  auto flight = std::make_shared<Flight>(std::move(draft), 0);
  flight->Launch(/*directly=*/false);
  return Future(std::make_shared<FlightHandle>(std::move(connection), std::move(flight), false));
}

Stream Flight::StartStream(std::shared_ptr<Connection> connection, Draft draft,
                           std::uint32_t window) {
  auto flight = std::make_shared<Flight>(std::move(draft), std::max(window, 1U));
  flight->Launch(/*directly=*/false);
  return Stream(std::make_shared<FlightHandle>(std::move(connection), std::move(flight), true));
}

void Flight::Launch(bool directly) {
  try {
    if (draft_.cancel.stop_possible()) {
      on_stop_.emplace(draft_.cancel, [this] { Cancel(); });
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

void Flight::Claim() {
  session().lane().AwaitAdmission(draft_.deadline, draft_.cancel);
  ticket_ = session().NextNumber();
  Footprint& footprint = draft_.footprint;
  const std::set<Region*> copied = WithPrivateCopies(footprint);
  const std::vector<Access> awaited =
      copied.empty() ? std::vector<Access>() : WithCopyingIn(footprint);
  session().ledger().Pin(ticket_, footprint.accesses, copied.empty() ? footprint.accesses : awaited,
                         draft_.deadline, draft_.cancel);
  for (const Tensor& input : std::exchange(footprint.inputs_in_place, {})) {
    StateOf(input)->CheckCurrent();
  }
  AwaitProducers(draft_);
  if (!copied.empty()) {
    std::vector<Access> cleared;
    std::ranges::copy_if(awaited, std::back_inserter(cleared), &Access::writes);
    for (Region* region : copied) {
      region->private_copy.CopyToLease(cleared);
    }
  }
  if (draft_.rounds) {
    draft_.round = ++*draft_.rounds;
  }
}

// Fills in what each attempt has of its own.
Request Flight::Stamp() {
  if (draft_.cancel.stop_requested()) {
    throw CancelledEarly();
  }
  draft_.message.set_timeout_us(draft_.deadline.TimeoutUs());
  draft_.message.set_number(session().NextNumber());
  if (draft_.on_send) {
    draft_.on_send(draft_.message.number());
  }
  if (streaming()) {
    return Request::InferStream(draft_.message, window_);
  }
  return {"Infer", draft_.message};
}

bool Flight::SendDirectly() {
  return session().direct().Call(Stamp(), draft_.cancel, [this](v1::Frame& frame) {
    if (draft_.order) {
      draft_.order->NoteAnswer(frame);
    }
    OnFrame(frame);
  });
}

void Flight::Send() {
  const std::scoped_lock lock(mutex_);
  if (cancelled_) {
    throw CancelledEarly();
  }
  call_ = session().lane().Start(
      Stamp(), [self = shared_from_this()](v1::Frame& frame) { self->OnFrame(frame); },
      {.kind = CallKind::kRequest, .order = draft_.order});
}

void Flight::OnFrame(v1::Frame& frame) {
  if (frame.has_error()) {
    OnError(frame.error());
  } else if (frame.has_reply()) {
    OnReply(frame.reply());
  } else {
    Unpin();
    Finish(std::nullopt, std::nullopt);
  }
}

void Flight::OnReply(const std::string& bytes) {
  std::optional<Result> result;
  std::optional<Error> failure;
  try {
    result = ReadReply(bytes);
    for (Region* region : WithPrivateCopies(draft_.footprint)) {
      region->private_copy.CopyFromLease(draft_.footprint.accesses);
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
    session().lane().Cancel(call_);
  } else if (!error_) {
    results_.push_back(std::move(*result));
    arrived_.notify_all();
  }
}

Result Flight::ReadReply(const std::string& bytes) {
  if (streaming()) {
    return ReadResult(draft_, std::move(*Parse<v1::InferStreamResponse>(bytes).mutable_response()));
  }
  return ReadResult(draft_, Parse<v1::InferResponse>(bytes));
}

void Flight::OnError(const v1::Error& error) {
  if (error.reason() == v1::REASON_MODEL_CHANGED) {
    session().catalogue().Forget(draft_.message.model());
    if (draft_.may_resend && error.outcome() == v1::OUTCOME_NOT_RUN) {
      Resend();
      return;
    }
  }
  if (error.reason() == v1::REASON_LEASE_LOST) {
    for (const Hold& hold : draft_.footprint.holds) {
      hold->reusable = false;
    }
  }
  if (error.settled()) {
    Unpin();
  } else {
    UnpinOnceSettled(session(), ticket_, draft_.message.number(),
                     std::exchange(draft_.footprint, {}));
  }
  Finish(std::nullopt, FromWire(error));
}

void Flight::Resend() {
  try {
    draft_.DropPlan();
    Send();
  } catch (const Error& error) {
    Unpin();
    Finish(std::nullopt, error);
  }
}

// Comes before the caller hears of the end, so that its next request finds the leases pooled.
void Flight::Unpin() {
  session().ledger().Unpin(ticket_, std::exchange(draft_.footprint.accesses, {}));
  draft_.footprint.inputs_in_place.clear();
  draft_.footprint.holds.clear();
}

void Flight::Finish(std::optional<Result> result, std::optional<Error> error) {
  if (draft_.on_finish) {
    draft_.on_finish(draft_.message.number(), error);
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

bool Flight::Wait(Deadline deadline) {
  session().origin().Check("request");
  std::unique_lock lock(mutex_);
  return arrived_.wait_until(lock, deadline.time(),
                             [this] { return finished_ || !results_.empty(); });
}

std::optional<Result> Flight::Next() {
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
    session().lane().Credit(call_, std::exchange(credit_owed_, 0));
  }
  return result;
}

void Flight::Cancel() {
  if (session().origin().inherited()) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  cancelled_ = true;
  session().lane().Cancel(call_);
}

}  // namespace tensorlease::internal
