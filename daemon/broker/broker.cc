#include "broker/broker.h"

#include <vector>

#include "base/log.h"
#include "base/text.h"
#include "broker/api_limits.h"
#include "broker/layout.h"
#include "broker/pinning.h"
#include "broker/request_checks.h"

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

Result<> CheckLeaseRequest(const v1::LeaseRequest& request) {
  if (!request.has_layout() && request.byte_size() == 0) {
    return Fail(v1::REASON_INVALID_REQUEST, "a lease needs a layout, or a size of at least 1 byte");
  }
  if (request.has_layout() && request.placement().ByteSizeLong() > 0) {
    return Fail(v1::REASON_INVALID_REQUEST, "give a layout's placement in the layout itself");
  }
  return request.has_layout() ? CheckLayoutSpec(request.layout())
                              : CheckPlacement(request.placement());
}

std::vector<std::shared_ptr<Region>> LeasesOf(const Session& session) {
  std::vector<std::shared_ptr<Region>> leases;
  leases.reserve(session.leases.size());
  for (const auto& [id, region] : session.leases) {
    leases.push_back(region);
  }
  return leases;
}

}  // namespace

Broker::Broker(const Parts& parts)
    : scheduler_(parts.scheduler),
      upstream_(parts.upstream),
      regions_(scheduler_, upstream_, parts.name_prefix),
      lessor_(scheduler_, parts.host_memory, parts.cuda_memory, regions_, sessions_),
      queues_(scheduler_, parts.config),
      sequences_(scheduler_, upstream_, parts.config, parts.seed),
      inferences_{.scheduler = scheduler_,
                  .upstream = upstream_,
                  .regions = regions_,
                  .lessor = lessor_,
                  .queues = queues_,
                  .sequences = sequences_} {}

Result<SessionId> Broker::OpenSession(const Caller& caller, const std::string& name,
                                      std::string token,
                                      std::unique_ptr<SessionObserver> observer) {
  RETURN_IF_ERROR(CheckNotStopping());
  RETURN_IF_ERROR(CheckName("the session's name", name));
  const std::shared_ptr<Session> session = sessions_.Add(std::move(token));
  session->name = name;
  session->caller = caller;
  session->observer = std::move(observer);
  session->opened = scheduler_.Now();
  session->last_call = session->opened;
  open_sessions_.emplace(session->id, session);
  Log(Severity::kDebug, "{} opened", session->Describe());
  return session->id;
}

void Broker::EndSession(SessionId id, const Error& cause) {
  const auto open = open_sessions_.extract(id);
  if (open.empty()) {
    return;
  }
  Session& session = *open.mapped();
  session.ended = true;
  Log(session.leases.empty() ? Severity::kDebug : Severity::kInfo,
      "{} ended, as {}: reclaiming {} in {} leases", session.Describe(), cause.message(),
      FormatBytes(session.held_bytes.Used()), session.held_regions.Used());
  session.observer->Ended(cause);

  // Abandoning a request removes it from the list.
  for (Inference* request : std::set(session.requests.All())) {
    request->Abandon(MakeError(cause.reason(), "the session ended, as " + cause.message()));
  }
  sequences_.EndAll(id);
  for (const std::shared_ptr<Region>& lease : LeasesOf(session)) {
    lease->Evict();
  }
}

void Broker::ClientExited(SessionId id) {
  const std::shared_ptr<Session> session = sessions_.Find(id);
  if (session == nullptr) {
    return;
  }
  EndSession(id, MakeError(v1::REASON_CANCELLED, "its process exited"));
  for (const std::shared_ptr<Region>& lease : LeasesOf(*session)) {
    lease->Release();
  }
}

void Broker::EndAllSessions() {
  while (!open_sessions_.empty()) {
    EndSession(open_sessions_.begin()->first,
               MakeError(v1::REASON_SHUTTING_DOWN, "the daemon is stopping"));
  }
}

bool Broker::Idle() const {
  return sessions_.Empty() && regions_.Idle() && sequences_.Idle() && !HasRequests();
}

Result<> Broker::CheckNotStopping() const {
  return stopping_ ? Fail(v1::REASON_SHUTTING_DOWN, "the daemon is stopping") : Result<>();
}

Result<std::shared_ptr<Session>> Broker::Authenticate(const Caller& caller,
                                                      const std::string& token,
                                                      bool may_have_ended) {
  std::shared_ptr<Session> session = sessions_.Find(token);
  if (session == nullptr || session->caller.uid != caller.uid ||
      (session->ended && (!may_have_ended || session->leases.empty()))) {
    return Fail(v1::REASON_SESSION_UNKNOWN,
                "the session is not known: it has ended, or its token is missing or another "
                "user's. Call OpenSession, and keep its stream open");
  }
  ++session->calls;
  session->last_call = scheduler_.Now();
  return session;
}

Result<std::shared_ptr<Session>> Broker::AuthenticateIfGiven(const Caller& caller,
                                                             const std::string& token) {
  return token.empty() ? std::shared_ptr<Session>() : Authenticate(caller, token);
}

void Broker::Lease(const Caller& caller, const v1::LeaseRequest& request,
                   Done<v1::LeaseResponse> done) {
  auto session =
      CheckNotStopping().and_then([&] { return Authenticate(caller, request.session()); });
  Result<> checked = CheckLeaseRequest(request);
  if (Refused(session, done) || Refused(checked, done)) {
    return;
  }
  if (request.has_layout()) {
    PlanAfresh(request.layout(), [this, owner = std::move(*session),
                                  done = std::move(done)](Result<v1::Layout> layout) mutable {
      if (!Refused(layout, done)) {
        lessor_.Lease(std::move(owner), std::move(*layout), std::move(done));
      }
    });
    return;
  }
  lessor_.Lease(*session, request.placement(), request.byte_size(),
                [done = std::move(done)](Result<std::shared_ptr<Region>> region) mutable {
                  if (!Refused(region, done)) {
                    v1::LeaseResponse response;
                    *response.add_leases() = (*region)->Info();
                    done(std::move(response));
                  }
                });
}

void Broker::PlanLayout(const v1::LayoutSpec& spec, Done<v1::Layout> done) {
  Result<> checked = CheckLayoutSpec(spec);
  if (Refused(checked, done)) {
    return;
  }
  if (const auto model = upstream_.KnownModel(spec.model(), spec.version())) {
    if (Result<v1::Layout> layout = daemon::PlanLayout(spec, *model)) {
      done(std::move(layout));
      return;
    }
  }
  PlanAfresh(spec, std::move(done));
}

void Broker::PlanAfresh(const v1::LayoutSpec& spec, Done<v1::Layout> done) {
  upstream_.FetchModel(
      spec.model(), spec.version(),
      [spec, done = std::move(done)](Result<std::shared_ptr<const Model>> model) mutable {
        done(model ? daemon::PlanLayout(spec, **model) : Forward(model));
      });
}

Result<> Broker::Release(const Caller& caller, const std::string& token, uint64_t lease_id) {
  // A session that has ended may still have GPU memory to give back.
  auto session = Authenticate(caller, token, /*may_have_ended=*/true);
  if (!session) {
    return Forward(session);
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

void Broker::Write(const Caller& caller, v1::WriteRequest request, Done<> done) {
  v1::Slice slice;
  slice.set_lease_id(request.lease_id());
  slice.set_offset(request.offset());
  slice.set_byte_size(request.data().size());
  Result<Pin> pin = PinChunk(caller, request.session(), slice, Access::kWrite);
  if (Refused(pin, done)) {
    return;
  }
  Scheduler& workers = pin->In().Workers();
  auto write = [pin = std::move(*pin), request = std::move(request)] {
    return pin.Bytes().Write(request.offset(), request.data());
  };
  workers.Offload(std::move(write), NotingFaults(std::move(done)));
}

void Broker::Read(const Caller& caller, const v1::ReadRequest& request, Done<std::string> done) {
  Result<Pin> pin = PinChunk(caller, request.session(), request.slice(), Access::kRead);
  if (Refused(pin, done)) {
    return;
  }
  Scheduler& workers = pin->In().Workers();
  auto read = [pin = std::move(*pin), slice = request.slice()]() -> Result<std::string> {
    std::string data(slice.byte_size(), '\0');
    RETURN_IF_ERROR(pin.Bytes().Read(slice.offset(), data));
    return data;
  };
  workers.Offload(std::move(read), NotingFaults(std::move(done)));
}

template <typename T>
Done<T> Broker::NotingFaults(Done<T> done) {
  return [this, done = std::move(done)](Result<T> result) mutable {
    if (!result) {
      regions_.NoteFault(result.error());
    }
    done(std::move(result));
  };
}

std::weak_ptr<Inference> Broker::Infer(const Caller& caller, v1::InferRequest request,
                                       Answer answer) {
  auto session =
      CheckNotStopping().and_then([&] { return AuthenticateIfGiven(caller, request.session()); });
  const auto inference = std::make_shared<Inference>(inferences_, session.value_or(nullptr), caller,
                                                     std::move(request), std::move(answer));
  if (session) {
    inference->Start();
  } else {
    inference->Abandon(std::move(session.error()));
  }
  return inference;
}

void Broker::Settle(const Caller& caller, const v1::SettleRequest& request, Done<> done) {
  auto session = Authenticate(caller, request.session());
  if (Refused(session, done)) {
    return;
  }
  if (request.number() == 0) {
    done(Fail(v1::REASON_INVALID_REQUEST, "Settle needs a request's number, which is never 0"));
  } else if (Inference* inference = (*session)->requests.Bar(request.number())) {
    inference->WhenSettled([done = std::move(done)]() mutable { done({}); });
  } else {
    done({});
  }
}

void Broker::EndSequence(const Caller& caller, const v1::EndSequenceRequest& request, Done<> done) {
  auto session = request.sequence().shared() ? AuthenticateIfGiven(caller, request.session())
                                             : Authenticate(caller, request.session());
  Result<> checked = CheckModelName(request.model(), "").and_then([&] {
    return CheckSequence(request.sequence());
  });
  if (Refused(session, done) || Refused(checked, done)) {
    return;
  }
  const SessionId owner = *session != nullptr ? (*session)->id : kNoSession;
  sequences_.End(SequenceKey(owner, caller.uid, request.model(), request.sequence()),
                 std::move(done));
}

void Broker::Report(const Caller& caller, v1::GetStatusResponse& status) const {
  for (const std::shared_ptr<Session>& session : sessions_.All()) {
    if (caller.MaySee(session->caller)) {
      v1::SessionStatus& row = *status.add_sessions();
      row = session->Status(scheduler_.Now());
      row.set_sequences(sequences_.Count(session->id));
    }
  }
  regions_.Report(caller, status);
  status.set_cuda_unavailable(lessor_.CudaProblem());
  status.mutable_counters()->set_shed_requests(inferences_.shed);
}

}  // namespace tensorlease::daemon
