#include "broker/broker.h"

#include "base/text.h"
#include "broker/api_limits.h"
#include "broker/countdown.h"
#include "broker/lease/staging.h"
#include "broker/request/pinning.h"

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

Broker::Broker(const Parts& parts)
    : scheduler_(parts.scheduler),
      upstream_(parts.upstream),
      journal_(parts.journal),
      config_(parts.config),
      events_(scheduler_),
      quotas_(parts.config.limits),
      session_ids_(journal_, "session ids", &saved::Item::set_session_ids_up_to),
      waiting_room_(scheduler_, sessions_),
      regions_({.scheduler = scheduler_,
                .upstream = upstream_,
                .journal = journal_,
                .events = events_,
                .name_prefix = parts.name_prefix,
                .new_secret = parts.new_secret,
                .on_refund = [this] { waiting_room_.Review(); }}),
      allocator_({.scheduler = scheduler_,
                  .host = parts.host_memory,
                  .cuda = parts.cuda_memory,
                  .regions = regions_,
                  .quotas = quotas_,
                  .waiting_room = waiting_room_,
                  .events = events_}),
      client_regions_({.scheduler = scheduler_,
                       .allocator = allocator_,
                       .journal = journal_,
                       .kept = regions_.Kept(),
                       .open_file = parts.open_clients_file,
                       .seed = parts.seed}),
      sequences_({.scheduler = scheduler_,
                  .upstream = upstream_,
                  .journal = journal_,
                  .config = config_,
                  .sessions = sessions_,
                  .quotas = quotas_,
                  .seed = parts.seed}),
      requests_{.scheduler = scheduler_,
                .upstream = upstream_,
                .quotas = quotas_,
                .regions = regions_,
                .allocator = allocator_,
                .sequences = sequences_,
                .queues = {scheduler_, config_}} {}

bool Broker::Idle() const {
  return sessions_.Empty() && regions_.Idle() && sequences_.Idle() && !HasRequests();
}

void Broker::LimitsChanged() {
  quotas_.LimitsChanged();
  waiting_room_.LimitsChanged();
}

void Broker::UpstreamChanged() {
  const Result<> available = upstream_.Available();
  if (!available) {
    upstream_lost_at_ = upstream_lost_at_.value_or(scheduler_.Now());
    events_.Add(available.error().message());
  } else if (const auto lost_at = std::exchange(upstream_lost_at_, std::nullopt)) {
    const auto outage = scheduler_.Now() - *lost_at;
    events_.Add(fmt::format("Triton is back after {}. Regions to register again: {}",
                            FormatDuration(outage), regions_.Count()));
  } else if (upstream_seen_) {
    events_.Add(fmt::format("Triton restarted, or lost its regions. Regions to register again: {}",
                            regions_.Count()));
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
  waiting_room_.Close(CheckNotStopping().error());
  for (const auto& [id, session] : open_sessions_) {
    ReleaseStagingMemory(*session, TimePoint::max());
  }
}

Result<> Broker::CheckNotStopping() const {
  return stopping_ ? Fail(v1::REASON_SHUTTING_DOWN, "the daemon is stopping") : Result<>();
}

void Broker::Lease(const Caller& caller, const v1::LeaseRequest& request,
                   std::function<bool()> given_up, Done<v1::LeaseResponse> done,
                   std::optional<v1::Layout> layout) {
  auto session =
      CheckNotStopping().and_then([&] { return Authenticate(caller, request.session()); });
  if (Refused(session, done)) {
    return;
  }
  const LeaseAllocator::Requester requester = {
      .session = std::move(*session),
      .wait_limit = allocator_.Waiting(DurationFromMicros(request.wait_us()), std::move(given_up)),
      .register_meanwhile = request.register_meanwhile()};
  if (layout) {
    allocator_.Lease(requester, std::move(*layout), std::move(done));
    return;
  }
  allocator_.Lease(requester, request.placement(), request.byte_size(),
                   [done = std::move(done)](Result<std::shared_ptr<Region>> region) mutable {
                     if (!Refused(region, done)) {
                       v1::LeaseResponse response;
                       *response.add_leases() = (*region)->Info();
                       done(std::move(response));
                     }
                   });
}

Result<> Broker::Release(const Caller& caller, const std::string& token, uint64_t lease_id) {
  // A session that has ended may still have GPU memory to give back.
  auto session = Authenticate(caller, token, /*may_have_ended=*/true);
  if (!session) {
    return Forward(session);
  }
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
  if (!session) {
    return Forward(session);
  }
  Result<Pin> pin = PinSlice(**session, slice, access);
  if (!pin) {
    return pin;
  }
  if (slice.byte_size() > kMaxChunkBytes) {
    return Fail(v1::REASON_LIMIT_EXCEEDED, "a chunk of {} bytes is above the limit of {}",
                slice.byte_size(), FormatBytes(kMaxChunkBytes));
  }
  RETURN_IF_ERROR(pin->In().Verify());
  return pin;
}

void Broker::Write(const Caller& caller, v1::WriteRequest request, std::function<bool()> given_up,
                   Done<> done) {
  v1::Slice slice;
  slice.set_lease_id(request.lease_id());
  slice.set_offset(request.offset());
  slice.set_byte_size(request.data().size());
  Result<Pin> pin = PinChunk(caller, request.session(), slice, Access::kWrite);
  if (Refused(pin, done)) {
    return;
  }
  Region& region = pin->In();
  auto write = [pin = std::move(*pin), request = std::move(request)]() mutable {
    // The bytes are freed on the worker too.
    const v1::WriteRequest taken = std::move(request);
    return pin.Bytes().Write(taken.offset(), taken.data());
  };
  Copy(region, std::move(write), std::move(given_up), std::move(done));
}

void Broker::Read(const Caller& caller, const v1::ReadRequest& request, Done<std::string> done) {
  Result<Pin> pin = PinChunk(caller, request.session(), request.slice(), Access::kRead);
  if (Refused(pin, done)) {
    return;
  }
  Region& region = pin->In();
  auto read = [pin = std::move(*pin), slice = request.slice()]() -> Result<std::string> {
    std::string data(slice.byte_size(), '\0');
    RETURN_IF_ERROR(pin.Bytes().Read(slice.offset(), data));
    return data;
  };
  Copy(region, std::move(read), nullptr, std::move(done));
}

// `copy` holds a pin on the region.
template <typename Work, typename T>
void Broker::Copy(Region& region, Work copy, std::function<bool()> given_up, Done<T> done) {
  auto finish = [this, done = std::move(done)](Result<T> result) mutable {
    if (!result) {
      regions_.NoteFault(result.error());
    }
    done(std::move(result));
  };
  auto start = [&region, copy = std::move(copy), given_up = std::move(given_up),
                finish = std::move(finish)](const Result<>& fenced) mutable {
    if (!fenced) {
      finish(Forward(fenced));
    } else if (given_up && given_up()) {
      // Skip the copy, because the client may have written newer bytes there since it gave up.
      finish(Fail(v1::REASON_CANCELLED, "the client gave up"));
    } else {
      region.Workers().Offload(std::move(copy), std::move(finish));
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
