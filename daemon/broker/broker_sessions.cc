// The broker's calls by which sessions come and go: opened, adopted, resumed and ended.
#include <algorithm>
#include <vector>

#include "base/log.h"
#include "base/text.h"
#include "broker/api_limits.h"
#include "broker/broker.h"

namespace tensorlease::daemon {
namespace {

class NoObserver final : public SessionObserver {
  void Notify(const v1::OpenSessionResponse& /*event*/) override {}
  void Ended(const Error& /*cause*/) override {}
};

std::vector<std::shared_ptr<Region>> LeasesOf(const Session& session) {
  std::vector<std::shared_ptr<Region>> leases;
  leases.reserve(session.leases.size());
  for (const auto& [id, region] : session.leases) {
    leases.push_back(region);
  }
  return leases;
}

saved::Item ToSaved(const Session& session) {
  saved::Item item;
  saved::Session& saved = *item.mutable_session();
  saved.set_id(Number(session.id));
  saved.set_token(session.token);
  saved.set_name(session.name);
  saved.set_uid(session.caller.uid);
  saved.set_pid(session.caller.pid);
  saved.set_process_mark(session.process_mark);
  saved.set_ended(session.ended.has_value());
  saved.set_process_key(session.process_key);
  saved.set_unit(session.unit);
  return item;
}

void Welcome(const Session& session) {
  v1::OpenSessionResponse event;
  v1::SessionOpened& opened = *event.mutable_opened();
  opened.set_session(session.token);
  opened.set_session_id(Number(session.id));
  opened.set_daemon_version(TENSORLEASE_VERSION);
  for (const auto& [id, region] : session.leases) {
    if (region->IsInService()) {
      opened.add_lease_ids(Number(id));
    }
  }
  session.observer->Notify(event);
  for (const auto& [id, region] : session.leases) {
    if (region->IsLeased() && !region->IsInService()) {
      session.ReportLost(id, region->Verify().error());
    }
  }
  for (const auto& [id, error] : session.lost_leases) {
    session.ReportLost(id, error);
  }
}

}  // namespace

std::shared_ptr<Session> Broker::AddSession(SessionId id, const Opening& opening, Charges charges) {
  std::shared_ptr<Session> session = context_.sessions.Add(id, opening.token);
  session->name = opening.name;
  session->caller = opening.caller;
  session->unit = opening.unit;
  session->process_mark = opening.process_mark;
  session->process_key = opening.process_key;
  session->observer = std::make_unique<NoObserver>();
  session->charges = std::move(charges);
  session->opened = context_.scheduler.Now();
  session->last_call = session->opened;
  open_sessions_.emplace(id, session);
  return session;
}

Result<SessionId> Broker::OpenSession(const Opening& opening,
                                      std::unique_ptr<SessionObserver> observer) {
  RETURN_IF_ERROR(CheckNotStopping());
  const auto opened = opening.resuming ? ResumeSession(opening) : NewSession(opening);
  RETURN_IF_ERROR(opened);
  Session& session = **opened;
  session.observer = std::move(observer);
  session.process_mark = opening.process_mark;
  context_.journal.Put(JournalKey(session.id), ToSaved(session));
  Log(Severity::kDebug, "{} {}", session.Describe(), opening.resuming ? "resumed" : "opened");
  Welcome(session);
  return session.id;
}

Result<std::shared_ptr<Session>> Broker::NewSession(const Opening& opening) {
  RETURN_IF_ERROR(CheckName("the session's name", opening.name));
  auto charges =
      PayIfItFits(context_.quotas.ForOne(Resource::kSessions, opening.caller.uid, nullptr));
  RETURN_IF_ERROR(charges);
  return AddSession(SessionId{session_ids_.Next()}, opening, std::move(*charges));
}

Result<std::shared_ptr<Session>> Broker::ResumeSession(const Opening& opening) {
  if (revoked_tokens_.contains(opening.token)) {
    return Fail(v1::REASON_REVOKED, "an administrator revoked it");
  }
  auto session = Authenticate(opening.caller, opening.token);
  RETURN_IF_ERROR(session);
  if (!std::exchange((*session)->awaiting_resume, false)) {
    return Fail(v1::REASON_INVALID_REQUEST, "the session cannot be resumed: its stream is open");
  }
  (*session)->caller = opening.caller;
  if (opening.keep != nullptr) {
    KeepOnly(**session, *opening.keep);
  }
  return session;
}

void Broker::KeepOnly(Session& session, const v1::Holdings& keep) {
  const std::set<uint64_t> leases(keep.lease_ids().begin(), keep.lease_ids().end());
  for (const std::shared_ptr<Region>& lease : LeasesOf(session)) {
    // A client does not list the memory that it lent, so keep that.
    if (!leases.contains(Number(lease->Id())) && lease->Borrowed() == nullptr) {
      lease->Release();
    }
  }
  std::erase_if(session.lost_leases,
                [&](const auto& lost) { return !leases.contains(Number(lost.first)); });
  std::set<SequenceKey> sequences = sequences_.LenientOf(session.id);
  for (const v1::Holdings::OpenSequence& open : keep.sequences()) {
    sequences.emplace(session.id, session.caller.uid, open.model(), open.sequence());
  }
  sequences_.EndAll(session.id, /*except=*/sequences);
}

std::vector<saved::Session> Broker::Adopt(const SavedItems& items) {
  std::vector<saved::Session> adopted;
  for (const auto& [key, item] : items) {
    session_ids_.SkipTo(item.session_ids_up_to());
    regions_.SkipIdsTo(item.lease_ids_up_to());
    if (item.has_session()) {
      const saved::Session& saved = adopted.emplace_back(item.session());
      const Opening opening = {.caller = {.pid = saved.pid(), .uid = saved.uid()},
                               .name = saved.name(),
                               .token = saved.token(),
                               .process_mark = saved.process_mark(),
                               .unit = saved.unit(),
                               .process_key = saved.process_key()};
      Charges charges = Pay(context_.quotas.ForOne(Resource::kSessions, saved.uid(), nullptr));
      AddSession(SessionId{saved.id()}, opening, std::move(charges))->awaiting_resume = true;
    }
  }
  for (const auto& [key, item] : items) {
    if (item.has_lease()) {
      AdoptLease(item.lease());
    } else if (item.has_kept_registration()) {
      regions_.Kept().Adopt(item.kept_registration());
    } else if (item.has_sequence()) {
      sequences_.Adopt(item.sequence());
      // The last daemon may have died while it was ending the session.
      const SessionId owner{item.sequence().owner().session_id()};
      if (owner != kNoSession && !open_sessions_.contains(owner)) {
        sequences_.EndAll(owner);
      }
    }
  }
  AdoptAliases(items);
  if (!adopted.empty()) {
    context_.events.Add(fmt::format("the daemon restarted. Sessions adopted: {}; leases: {}",
                                    adopted.size(), regions_.Count()));
  }
  return adopted;
}

// Saves ended sessions whose leases stay registered, so the next daemon waits for their clients.
void Broker::SaveEndedSessions() {
  const auto on_host = [](const auto& lease) { return lease.second->OnHost(); };
  for (const std::shared_ptr<Session>& session : context_.sessions.All()) {
    if (session->ended && std::ranges::any_of(session->leases, on_host)) {
      context_.journal.Put(JournalKey(session->id), ToSaved(*session));
    }
  }
}

void Broker::AdoptAliases(const SavedItems& items) {
  for (const auto& [key, item] : items) {
    if (item.has_alias()) {
      client_regions_.Adopt(context_.sessions.Find(SessionId{item.alias().session_id()}).get(),
                            item.alias());
    }
  }
  // The last daemon may have died between saving a borrowed lease and its name.
  for (const auto& [id, session] : open_sessions_) {
    ClientRegions::ReleaseNameless(*session);
  }
}

void Broker::AdoptLease(const saved::Lease& lease) {
  const LeaseId id{lease.id()};
  const std::shared_ptr<Session> owner = context_.sessions.Find(SessionId{lease.session_id()});
  if (owner == nullptr) {
    context_.journal.Erase(JournalKey(id));
    return;
  }
  const Result<> adopted = lease.borrowed_key().empty() ? allocator_.Adopt(owner, lease)
                                                        : client_regions_.Adopt(owner, lease);
  if (!adopted) {
    context_.journal.Erase(JournalKey(id));
    const Error& lost = owner->lost_leases[id] = LeaseLost(id, adopted.error().message());
    Log(Severity::kWarning, "{}: {}", owner->Describe(), lost.message());
  }
}

void Broker::Observe(SessionId id, std::unique_ptr<SessionObserver> observer) {
  open_sessions_.at(id)->observer = std::move(observer);
}

const Session* Broker::FindSession(const std::string& token) const {
  const std::shared_ptr<Session> session = context_.sessions.Find(token);
  return session != nullptr && !session->ended ? session.get() : nullptr;
}

const Session* Broker::FindSessionOf(const Caller& caller, const std::string& process_key) const {
  for (const auto& [id, session] : open_sessions_) {
    if (session->process_key == process_key && session->caller.uid == caller.uid) {
      return session.get();
    }
  }
  return nullptr;
}

void Broker::TellOfEnd(const Session& session, const Error& cause, Departure departure) {
  // Staging memory is not the client's to release.
  const auto leases = std::ranges::count_if(
      session.leases, [](const auto& lease) { return !lease.second->IsStaging(); });
  const bool holds_leases = leases > 0;
  std::string text = "ended, as " + cause.message();
  if (departure == Departure::kClosed) {
    text = "closed its session";
  } else if (departure == Departure::kExited && holds_leases) {
    text = "exited without releasing " + Count(leases, "lease");
    ++abandoned_sessions_;
  }
  text += fmt::format(": {} reclaimed", FormatBytes(session.HeldBytes()));
  LogWithFields(holds_leases ? Severity::kInfo : Severity::kDebug,
                fmt::format("{} {}", session.Describe(), text),
                {{"session_id", Number(session.id)},
                 {"session", session.name},
                 {"pid", uint64_t{session.caller.pid}},
                 {"uid", uint64_t{session.caller.uid}}});
  if (holds_leases || cause.reason() == v1::REASON_REVOKED) {
    context_.events.Add(session, text);
  }
}

void Broker::EndSession(SessionId id, const Error& cause, Departure departure) {
  const auto open = open_sessions_.extract(id);
  if (open.empty()) {
    return;
  }
  Session& session = *open.mapped();
  session.ended = MakeError(cause.reason(), "the session ended, as " + cause.message());
  context_.journal.Erase(JournalKey(id));
  TellOfEnd(session, cause, departure);
  session.observer->Ended(cause);
  client_regions_.ForgetNames(session);

  // Abandoning a request removes it from the list.
  for (Request* request : std::set(session.requests.All())) {
    request->Abandon(*session.ended);
  }
  sequences_.EndAll(id);
  for (const std::shared_ptr<Region>& lease : LeasesOf(session)) {
    lease->Evict();
  }
}

void Broker::ClientExited(SessionId id, ClientExit exit) {
  const std::shared_ptr<Session> session = context_.sessions.Find(id);
  if (session == nullptr) {
    return;
  }
  session->exit = exit;
  if (context_.config.triton_api.unlink_files) {
    ClientRegions::RemoveFiles(*session);
  }
  EndSession(id, MakeError(v1::REASON_CANCELLED, "its process exited"),
             exit == ClientExit::kSeen ? Departure::kExited : Departure::kUnknown);
  for (const std::shared_ptr<Region>& lease : LeasesOf(*session)) {
    lease->TakeBack();
  }
}

void Broker::EndAllSessions() {
  while (!open_sessions_.empty()) {
    EndSession(open_sessions_.begin()->first,
               MakeError(v1::REASON_SHUTTING_DOWN, "the daemon is stopping"));
  }
}

Result<> Broker::Revoke(const v1::RevokeRequest& request) {
  if (request.has_lease_id()) {
    return regions_.Revoke(LeaseId{request.lease_id()});
  }
  if (!request.has_session_id()) {
    return Fail(v1::REASON_INVALID_REQUEST, "name a lease or a session to revoke");
  }
  const SessionId id{request.session_id()};
  if (!open_sessions_.contains(id)) {
    return Fail(v1::REASON_SESSION_UNKNOWN, "there is no open session {}", Number(id));
  }
  if (const Session& session = *open_sessions_.at(id); session.awaiting_resume) {
    revoked_tokens_.insert(session.token);
  }
  EndSession(id, MakeError(v1::REASON_REVOKED, "an administrator revoked it"));
  return {};
}

Result<std::shared_ptr<Session>> Broker::Authenticate(const Caller& caller,
                                                      const std::string& token,
                                                      bool may_have_ended) {
  std::shared_ptr<Session> session = context_.sessions.Find(token);
  if (session == nullptr || session->caller.uid != caller.uid ||
      (session->ended && (!may_have_ended || session->leases.empty()))) {
    return Fail(v1::REASON_SESSION_UNKNOWN,
                "the session is not known: it has ended, or its token is missing or another "
                "user's. Call OpenSession, and keep its stream open");
  }
  ++session->calls;
  session->last_call = context_.scheduler.Now();
  return session;
}

Result<std::shared_ptr<Session>> Broker::AuthenticateIfGiven(const Caller& caller,
                                                             const std::string& token) {
  return token.empty() ? std::shared_ptr<Session>() : Authenticate(caller, token);
}

}  // namespace tensorlease::daemon
