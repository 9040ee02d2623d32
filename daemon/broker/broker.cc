#include "broker/broker.h"

#include "base/text.h"
#include "broker/api_limits.h"
#include "broker/countdown.h"
#include "broker/lease/staging.h"

namespace tensorlease::daemon {
namespace {

// If `result` failed, hands its error to `done` and returns true.
template <typename T, typename U>
bool Refused(Result<T>& result, Done<U>& done) {
  if (!result) {
    done(Forward(result));
  }
  return !result;
}

v1::SettleResponse LeasesMadeFor(const Session& session, uint64_t request) {
  v1::SettleResponse response;
  for (const auto& [id, region] : session.leases) {
    if (region->MadeFor() == request) {
      response.add_lease_ids(Number(id));
    }
  }
  return response;
}

}  // namespace

bool Broker::Idle() const {
  return context_.sessions.Empty() && regions_.Idle() && sequences_.Idle() && !HasRequests();
}

void Broker::LimitsChanged() {
  context_.quotas.LimitsChanged();
  context_.waiting_room.LimitsChanged();
}

void Broker::UpstreamChanged() {
  const Result<> available = context_.upstream.Available();
  if (!available) {
    upstream_lost_at_ = upstream_lost_at_.value_or(context_.scheduler.Now());
    context_.events.Add(available.error().message());
  } else if (const auto lost_at = std::exchange(upstream_lost_at_, std::nullopt)) {
    const auto outage = context_.scheduler.Now() - *lost_at;
    context_.events.Add(fmt::format("Triton is back after {}. Regions to register again: {}",
                                    FormatDuration(outage), regions_.Count()));
  } else if (upstream_seen_) {
    context_.events.Add(fmt::format(
        "Triton restarted, or lost its regions. Regions to register again: {}", regions_.Count()));
  }
  upstream_seen_ = true;
  regions_.UpstreamChanged();
}

HeldCalls::Models Broker::ModelsInUse(TimePoint from, TimePoint to) const {
  HeldCalls::Models models;
  for (const std::shared_ptr<Request>& request : requests_.unsettled) {
    if (request->Started() > to) {
      break;
    }
    if (request->Started() >= from) {
      const Job& job = request->GetJob();
      HeldCalls::Scope& scope = models[job.model];
      if (job.step && (job.step->start || job.step->start_if_closed || request->IsStream())) {
        scope = HeldCalls::Scope::kAllButOpenSequences;
      }
    }
  }
  return models;
}

void Broker::StopStreams(TimePoint started_by) {
  // Abandoning a request may remove it from the list.
  for (const std::shared_ptr<Request>& request : std::list(requests_.unsettled)) {
    if (request->IsStream() && request->Started() <= started_by) {
      request->Abandon(MakeError(v1::REASON_SHUTTING_DOWN,
                                 "the daemon is stopping, and the stream has outlasted its "
                                 "shutdown_timeout"));
    }
  }
}

bool Broker::HasStreams(TimePoint started_by) const {
  return std::ranges::any_of(requests_.unsettled, [started_by](const auto& request) {
    return request->IsStream() && request->Started() <= started_by;
  });
}

void Broker::SaveForNextDaemon() {
  sequences_.SaveLastSteps();
  SaveEndedSessions();
  regions_.PrepareHandOver();
}

void Broker::RefuseNewWork() {
  stopping_ = true;
  held_.HoldOnly({});
  context_.waiting_room.Close(CheckNotStopping().error());
  for (const auto& [id, session] : open_sessions_) {
    ReleaseStagingMemory(*session, TimePoint::max());
  }
}

Result<> Broker::CheckNotStopping() const {
  return stopping_ ? Fail(v1::REASON_SHUTTING_DOWN, "the daemon is stopping") : Result<>();
}

void Broker::Lease(const Caller& caller, const v1::LeaseRequest& request,
                   std::function<bool()> given_up, Done<v1::LeaseResponse> done,
                   std::vector<v1::LayoutPart> parts) {
  auto session =
      CheckNotStopping().and_then([&] { return Authenticate(caller, request.session()); });
  if (Refused(session, done)) {
    return;
  }
  const LeaseAllocator::Requester requester = {
      .session = std::move(*session),
      .wait_limit = allocator_.Waiting(DurationFromMicros(request.wait_us()), std::move(given_up)),
      .register_meanwhile = request.register_meanwhile()};
  if (parts.empty()) {
    *parts.emplace_back().mutable_placement() = request.placement();
    parts.back().set_byte_size(request.byte_size());
  }
  allocator_.LeaseAll(requester, std::move(parts), std::move(done));
}

Result<> Broker::Release(const Caller& caller, const std::string& token, uint64_t lease_id) {
  // A session that has ended may still have GPU memory to give back.
  auto session = Authenticate(caller, token, /*may_have_ended=*/true);
  RETURN_IF_ERROR(session);
  // A lease that was revoked is still there if it stays registered.
  if ((*session)->lost_leases.erase(LeaseId{lease_id}) > 0 &&
      !(*session)->leases.contains(LeaseId{lease_id})) {
    return {};
  }
  return (*session)->FindLease(lease_id).map([](const auto& lease) { lease->Release(); });
}

Result<Pin> Broker::PinChunk(const Caller& caller, const std::string& token, const v1::Slice& slice,
                             Access access) {
  auto session = Authenticate(caller, token);
  RETURN_IF_ERROR(session);
  Result<Pin> pin = PinSlice(**session, slice, access);
  RETURN_IF_ERROR(pin);
  if (slice.byte_size() > kMaxChunkBytes) {
    return Fail(v1::REASON_LIMIT_EXCEEDED, "a chunk of {} bytes is above the limit of {}",
                slice.byte_size(), FormatBytes(kMaxChunkBytes));
  }
  RETURN_IF_ERROR(pin->In().Verify());
  return pin;
}

void Broker::Copy(const Caller& caller, const std::string& token, const v1::Slice& slice,
                  Access access, Function<Result<>(Backing&)> copy, std::function<bool()> given_up,
                  Done<> done) {
  Result<Pin> pin = PinChunk(caller, token, slice, access);
  if (Refused(pin, done)) {
    return;
  }
  Region& region = pin->In();
  auto work = [pin = std::move(*pin), copy = std::move(copy)]() mutable {
    return copy(pin.Bytes());
  };
  auto finish = [this, done = std::move(done)](Result<> result) mutable {
    if (!result) {
      regions_.NoteFault(result.error());
    }
    done(std::move(result));
  };
  auto start = [&region, work = std::move(work), given_up = std::move(given_up),
                finish = std::move(finish)](const Result<>& fenced) mutable {
    if (!fenced) {
      finish(Forward(fenced));
    } else if (given_up && given_up()) {
      // Skip the copy, because the client may have written newer bytes there since it gave up.
      finish(Fail(v1::REASON_CANCELLED, "the client gave up"));
    } else {
      region.Workers().Offload(std::move(work), std::move(finish));
    }
  };
  if (region.IsInherited()) {
    region.WhenReady(std::move(start));
  } else {
    start({});
  }
}

void Broker::Borrow(const Caller& caller, const std::string& token, saved::Alias alias,
                    Done<> done) {
  auto session = CheckNotStopping().and_then([&] { return Authenticate(caller, token); });
  if (!Refused(session, done)) {
    client_regions_.Borrow(*session, std::move(alias), std::move(done));
  }
}

void Broker::Return(const Caller& caller, const std::string& token, v1::MemoryKind kind,
                    const std::optional<std::string>& name, Done<> done) {
  auto session = Authenticate(caller, token);
  if (!Refused(session, done)) {
    client_regions_.Return(**session, kind, name, std::bind_front(std::move(done), Result<>()));
  }
}

std::weak_ptr<Request> Broker::Submit(const Caller& caller, Job job,
                                      std::shared_ptr<Payload> payload) {
  const auto request =
      std::make_shared<Request>(requests_, caller, std::move(job), std::move(payload));
  const Job& taken = request->GetJob();
  held_.Start(taken.model, taken.session,
              taken.step ? taken.step->sequence : v1::Sequence::default_instance(),
              /*continues_sequence=*/taken.step && !taken.step->start, [this, caller, request] {
                request->Start(CheckNotStopping().and_then(
                    [&] { return AuthenticateIfGiven(caller, request->GetJob().session); }));
              });
  return request;
}

void Broker::Settle(const Caller& caller, const v1::SettleRequest& request,
                    std::function<bool()> given_up, Done<v1::SettleResponse> done) {
  auto session = Authenticate(caller, request.session());
  if (Refused(session, done)) {
    return;
  }
  if (request.number() == 0) {
    done(Fail(v1::REASON_INVALID_REQUEST, "Settle needs a request's number, which is never 0"));
    return;
  }
  // The request may have gone to the last daemon, which left no record of its slices.
  const auto& leases = (*session)->leases;
  auto answer = [owner = std::weak_ptr(*session), number = request.number(),
                 done = std::move(done)]() mutable {
    done(owner.expired() ? v1::SettleResponse() : LeasesMadeFor(*owner.lock(), number));
  };
  const auto one_over = Countdown(leases.size() + 1, std::move(answer));
  for (const auto& [id, region] : leases) {
    region->FenceInherited(one_over);
  }
  if (Request* open = (*session)->requests.Bar(request.number())) {
    open->WhenSettled(one_over, std::move(given_up));
  } else {
    one_over();
  }
}

void Broker::EndSequence(const Caller& caller, const v1::EndSequenceRequest& request, Done<> done) {
  held_.Start(request.model(), request.session(), request.sequence(), /*continues_sequence=*/true,
              [this, caller, request, done = std::move(done)]() mutable {
                EndSequenceNow(caller, request, std::move(done));
              });
}

void Broker::EndSequenceNow(const Caller& caller, const v1::EndSequenceRequest& request,
                            Done<> done) {
  auto session = request.sequence().shared() ? AuthenticateIfGiven(caller, request.session())
                                             : Authenticate(caller, request.session());
  // Refuse it as we refuse steps, so that it cannot overtake a step that is resent to the next
  // daemon.
  Result<> checked = CheckNotStopping();
  if (Refused(session, done) || Refused(checked, done)) {
    return;
  }
  const SessionId owner = *session != nullptr ? (*session)->id : kNoSession;
  sequences_.End(SequenceKey(owner, caller.uid, request.model(), request.sequence()),
                 std::move(done));
}

}  // namespace tensorlease::daemon
