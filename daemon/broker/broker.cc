#include "broker/broker.h"

#include "base/text.h"
#include "broker/api_limits.h"
#include "broker/client_memory/client_regions.h"
#include "broker/lease/staging.h"

namespace tensorlease::daemon {
namespace {

// Adds a lease to `so_far` for each part that has none yet, or takes them all back.
void LeaseAll(Regions& regions, LeaseOrder order, std::vector<v1::LayoutPart> parts,
              Done<v1::LeaseResponse> done, v1::LeaseResponse so_far = {}) {
  if (so_far.leases_size() == std::ssize(parts)) {
    done(std::move(so_far));
    return;
  }
  const v1::LayoutPart& part = parts[so_far.leases_size()];
  order.placement = part.placement();
  order.terms.byte_size = part.byte_size();
  auto on_leased = [&regions, order, parts = std::move(parts), so_far = std::move(so_far),
                    done = std::move(done)](Result<std::shared_ptr<Region>> leased) mutable {
    if (!leased) {
      for (const v1::LeaseInfo& lease : so_far.leases()) {
        order.terms.owner->FindLease(lease.id()).map([](const auto& made) { made->Release(); });
      }
      done(Forward(leased));
      return;
    }
    *so_far.add_leases() = (*leased)->Info();
    LeaseAll(regions, std::move(order), std::move(parts), std::move(done), std::move(so_far));
  };
  regions.Lease(std::move(order), std::move(on_leased));
}

}  // namespace

bool Broker::Idle() const {
  return context_.sessions.Count() == 0 && regions_.all.empty() && regions_.sweeping == 0 &&
         sequences_.Idle() && !HasRequests();
}

bool Broker::NeedsUpstream() const {
  return !sequences_.Idle() || regions_.sweeping > 0 || regions_.registering > 0 ||
         regions_.Find(&Region::IsToUnregister) != nullptr;
}

bool Broker::NeedsUpstreamToHandOver() const {
  // Wait for registrations in flight, which the next daemon could miss in its list. Also wait for
  // GPU regions, whose memory is freed when this process exits.
  const auto on_gpu = [](const Region& region) {
    return !region.OnHost() && region.IsToUnregister();
  };
  return sequences_.HasSentEnds() || regions_.registering > 0 || regions_.Find(on_gpu) != nullptr;
}

void Broker::UpstreamChanged() {
  const Result<> available = context_.upstream.Available();
  if (!available) {
    upstream_lost_at_ = upstream_lost_at_.value_or(context_.scheduler.Now());
    Note(available.error().message());
  } else if (const auto lost_at = std::exchange(upstream_lost_at_, std::nullopt)) {
    const auto outage = context_.scheduler.Now() - *lost_at;
    Note(fmt::format("Triton is back after {}. Regions to register again: {}",
                     FormatDuration(outage), regions_.all.size()));
  } else if (upstream_seen_) {
    Note(fmt::format("Triton restarted, or lost its regions. Regions to register again: {}",
                     regions_.all.size()));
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

void Broker::EndGpuLeases() {
  for (const auto& [id, region] : regions_.all) {
    if (!region->OnHost() && region->IsLeased()) {
      region->Lose(kGpuMemoryEnds);
    }
  }
}

void Broker::SaveForNextDaemon() {
  sequences_.SaveLastSteps();
  for (const auto& [id, region] : regions_.all) {
    // An ended session's lease may stay registered, and the next daemon must wait for its client.
    const Session& owner = region->Owner();
    if (owner.ended && region->OnHost() && owner.leases.contains(id)) {
      owner.Save(context_.journal);
    }
    region->PrepareHandOver();
  }
}

void Broker::Exit() {
  regions_.exiting = true;
  for (const auto& [id, region] : regions_.all) {
    region->Release();
  }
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
  if (!session) {
    done(Forward(session));
    return;
  }
  const Duration wait = std::max(DurationFromMicros(request.wait_us()), kTimeToTrim);
  LeaseOrder order = {
      .terms = {.owner = *session, .register_meanwhile = request.register_meanwhile()},
      .deadline = context_.scheduler.Now() + wait,
      .given_up = std::move(given_up)};
  if (parts.empty()) {
    *parts.emplace_back().mutable_placement() = request.placement();
    parts.back().set_byte_size(request.byte_size());
  }
  LeaseAll(regions_, std::move(order), std::move(parts), std::move(done));
}

Result<> Broker::Release(const Caller& caller, const std::string& token, uint64_t lease_id) {
  // A session that has ended may still have GPU memory to give back.
  ASSIGN_OR_RETURN(session, Authenticate(caller, token, /*may_have_ended=*/true));
  // A lease that was revoked is still there if it stays registered.
  const LeaseId id{lease_id};
  if (session->lost_leases.erase(id) > 0 && !session->leases.contains(id)) {
    return {};
  }
  return session->FindLease(lease_id).map([](const auto& lease) { lease->Release(); });
}

Result<> Broker::Copy(const Caller& caller, const std::string& token, const v1::Slice& slice,
                      Access access, Function<Result<>(Backing&)> copy,
                      std::function<bool()> given_up, Done<> done) {
  ASSIGN_OR_RETURN(session, Authenticate(caller, token));
  ASSIGN_OR_RETURN(pin, PinSlice(*session, slice, access));
  if (slice.byte_size() > kMaxChunkBytes) {
    return Fail(v1::REASON_LIMIT_EXCEEDED, "a chunk of {} bytes is above the limit of {}",
                slice.byte_size(), FormatBytes(kMaxChunkBytes));
  }
  Region& region = pin.In();
  RETURN_IF_ERROR(region.Verify());
  auto work = [pin = std::move(pin), copy = std::move(copy)]() mutable {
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
  return {};
}

void Broker::Borrow(const Caller& caller, const std::string& token, const saved::Alias& alias,
                    Done<> done) {
  auto session = CheckNotStopping().and_then([&] { return Authenticate(caller, token); });
  if (session) {
    BorrowMemory(regions_, *session, alias, std::move(done));
  } else {
    done(Forward(session));
  }
}

void Broker::Return(const Caller& caller, const std::string& token, v1::MemoryKind kind,
                    const std::optional<std::string>& name, Done<> done) {
  if (const auto session = Authenticate(caller, token)) {
    ReturnMemory(context_.journal, **session, kind, name,
                 std::bind_front(std::move(done), Result<>()));
  } else {
    done(Forward(session));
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

Result<> Broker::Settle(const Caller& caller, const v1::SettleRequest& request,
                        std::function<bool()> given_up, Done<v1::SettleResponse> done) {
  ASSIGN_OR_RETURN(session, Authenticate(caller, request.session()));
  if (request.number() == 0) {
    return Fail(v1::REASON_INVALID_REQUEST, "Settle needs a request's number, which is never 0");
  }
  auto answer = [weak = std::weak_ptr(session), number = request.number(),
                 done = std::move(done)]() mutable {
    v1::SettleResponse response;
    if (const std::shared_ptr<Session> owner = weak.lock()) {
      for (const auto& [id, region] : owner->leases) {
        if (region->MadeFor() == number) {
          response.add_lease_ids(Number(id));
        }
      }
    }
    done(std::move(response));
  };
  // The request may have gone to the last daemon, which left no record of its slices.
  const auto one_over = Countdown(session->leases.size() + 1, std::move(answer));
  for (const auto& [id, region] : session->leases) {
    if (region->IsInherited()) {
      region->Fence(region->Name(), one_over);
    } else {
      one_over();
    }
  }
  if (Request* open = session->requests.Bar(request.number())) {
    open->WhenSettled(one_over, std::move(given_up));
  } else {
    one_over();
  }
  return {};
}

void Broker::EndSequence(const Caller& caller, const v1::EndSequenceRequest& request, Done<> done) {
  auto end = [this, caller, request, done = std::move(done)]() mutable {
    const auto session = request.sequence().shared()
                             ? AuthenticateIfGiven(caller, request.session())
                             : Authenticate(caller, request.session());
    // Refuse it as we refuse steps, so that it cannot overtake a step that is resent to the next
    // daemon.
    if (const Result<> checked = session ? CheckNotStopping() : Forward(session); !checked) {
      done(checked);
      return;
    }
    const SessionId owner = *session != nullptr ? (*session)->id : kNoSession;
    sequences_.End(SequenceKey(owner, caller.uid, request.model(), request.sequence()),
                   std::move(done));
  };
  held_.Start(request.model(), request.session(), request.sequence(), /*continues_sequence=*/true,
              std::move(end));
}

}  // namespace tensorlease::daemon
