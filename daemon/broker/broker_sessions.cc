// The broker's calls by which sessions come and go: opened, adopted, resumed and ended.
#include <algorithm>
#include <vector>

#include "base/log.h"
#include "base/text.h"
#include "broker/api_limits.h"
#include "broker/broker.h"

namespace tensorlease::daemon {
namespace {

void Welcome(const Session& session) {
  v1::OpenSessionResponse event;
  v1::SessionOpened& opened = *event.mutable_opened();
  opened.set_session(session.token);
  opened.set_session_id(Number(session.id));
  opened.set_daemon_version(TENSORLEASE_VERSION);
  std::map<LeaseId, Error> lost = session.lost_leases;
  for (const auto& [id, region] : session.leases) {
    if (region->IsInService()) {
      opened.add_lease_ids(Number(id));
    } else if (region->IsLeased()) {
      lost.emplace(id, region->Verify().error());
    }
  }
  session.observer->Notify(event);
  for (const auto& [id, error] : lost) {
    session.ReportLost(id, error);
  }
}

// Unlinks the files that the session lent, except those that another session uses.
void RemoveLentFiles(const Session& session) {
  for (const auto& [id, region] : session.leases) {
    if (!region->IsBorrowed() || region->CountOtherOwners() > 0) {
      continue;
    }
    if (const Result<> removed = region->Bytes()->RemoveFile(); !removed) {
      Log(Severity::kWarning, "{}: {}", session.Describe(), removed.error().message());
    }
  }
}

}  // namespace

Result<const Session*> Broker::OpenSession(const ClientIdentity& client,
                                           std::unique_ptr<SessionObserver> observer,
                                           const v1::Holdings* keep) {
  RETURN_IF_ERROR(CheckNotStopping());
  const bool resumes = !client.token.empty();
  ASSIGN_OR_RETURN(session, resumes ? ResumeSession(client) : NewSession(client));
  if (resumes && keep != nullptr) {
    KeepOnly(*session, *keep);
  }
  session->observer = std::move(observer);
  session->Save(context_.journal);
  Log(Severity::kDebug, "{} {}", session->Describe(), resumes ? "resumed" : "opened");
  Welcome(*session);
  return session.get();
}

Result<std::shared_ptr<Session>> Broker::NewSession(ClientIdentity client) {
  RETURN_IF_ERROR(CheckName("the session's name", client.name));
  const Bill bill = context_.quotas.ForOne(Resource::kSessions, client.caller.uid, nullptr);
  ASSIGN_OR_RETURN(charges, PayIfItFits(bill));
  client.token = fmt::format("{:016x}{:016x}", context_.new_secret(), context_.new_secret());
  return AddSession(SessionId{session_ids_.Next()}, client, std::move(charges));
}

std::shared_ptr<Session> Broker::AddSession(SessionId id, const ClientIdentity& client,
                                            Charges charges) {
  std::shared_ptr<Session> session = context_.sessions.Add(id, client);
  session->charges = std::move(charges);
  session->opened = context_.scheduler.Now();
  session->last_call = session->opened;
  open_sessions_.emplace(id, session);
  return session;
}

Result<std::shared_ptr<Session>> Broker::ResumeSession(const ClientIdentity& client) {
  if (revoked_tokens_.contains(client.token)) {
    return Fail(v1::REASON_REVOKED, "an administrator revoked it");
  }
  ASSIGN_OR_RETURN(session, Authenticate(client.caller, client.token));
  if (!std::exchange(session->awaiting_resume, false)) {
    return Fail(v1::REASON_INVALID_REQUEST, "the session cannot be resumed: its stream is open");
  }
  session->caller = client.caller;
  session->process_mark = client.process_mark;
  return session;
}

void Broker::KeepOnly(Session& session, const v1::Holdings& keep) {
  const std::set<uint64_t> leases(keep.lease_ids().begin(), keep.lease_ids().end());
  for (const auto& [id, lease] : std::map(session.leases)) {
    // A client does not list the memory that it lent, so keep that.
    if (!leases.contains(Number(id)) && !lease->IsBorrowed()) {
      lease->Release();
    }
  }
  std::erase_if(session.lost_leases,
                [&](const auto& lost) { return !leases.contains(Number(lost.first)); });
  std::set<SequenceKey> sequences;
  for (const v1::Holdings::OpenSequence& open : keep.sequences()) {
    sequences.emplace(session.id, session.caller.uid, open.model(), open.sequence());
  }
  sequences_.EndAll(session.id, /*keep=*/&sequences);
}

std::vector<saved::Session> Broker::Adopt(const SavedItems& items) {
  std::vector<saved::Session> adopted;
  for (const auto& [key, item] : items) {
    session_ids_.SkipTo(item.session_ids_up_to());
    regions_.ids.SkipTo(item.lease_ids_up_to());
    if (item.has_session()) {
      const saved::Session& saved = adopted.emplace_back(item.session());
      const ClientIdentity client = {.caller = {.pid = saved.pid(), .uid = saved.uid()},
                                     .name = saved.name(),
                                     .token = saved.token(),
                                     .unit = saved.unit(),
                                     .process_key = saved.process_key(),
                                     .process_mark = saved.process_mark()};
      Charges charges = Pay(context_.quotas.ForOne(Resource::kSessions, saved.uid(), nullptr));
      AddSession(SessionId{saved.id()}, client, std::move(charges))->awaiting_resume = true;
    }
  }
  for (const auto& [key, item] : items) {
    if (item.has_lease()) {
      AdoptLease(item.lease());
    } else if (item.has_kept_registration()) {
      regions_.kept.Keep(item.kept_registration());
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
    Note(fmt::format("the daemon restarted. Sessions adopted: {}; leases: {}", adopted.size(),
                     regions_.all.size()));
  }
  return adopted;
}

void Broker::AdoptLease(const saved::Lease& lease) {
  const LeaseId id{lease.id()};
  const std::shared_ptr<Session> owner = context_.sessions.Find(SessionId{lease.session_id()});
  if (owner == nullptr) {
    context_.journal.Erase(JournalKey(id));
  } else if (const Result<> adopted = regions_.Adopt(owner, lease); !adopted) {
    context_.journal.Erase(JournalKey(id));
    const Error& lost = owner->lost_leases[id] = LeaseLost(id, adopted.error().message());
    Log(Severity::kWarning, "{}: {}", owner->Describe(), lost.message());
  }
}

void Broker::AdoptAliases(const SavedItems& items) {
  std::set<LeaseId> named;
  for (const auto& [key, item] : items) {
    if (!item.has_alias()) {
      continue;
    }
    const auto owner = context_.sessions.Find(SessionId{item.alias().session_id()});
    const LeaseId lease{item.alias().lease_id()};
    // Keep the name of a lost lease, so that its next use gets an error with the cause.
    if (owner != nullptr && (owner->leases.contains(lease) || owner->lost_leases.contains(lease))) {
      owner->aliases[item.alias().name()] = item.alias();
      named.insert(lease);
    } else {
      context_.journal.Erase(JournalKey(item.alias()));
    }
  }
  // The last daemon may have died between saving a borrowed lease and its name.
  for (const auto& [id, region] : regions_.all) {
    if (region->IsBorrowed() && !named.contains(id)) {
      region->Release();
    }
  }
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
      session.leases, [](const auto& lease) { return !lease.second->Terms().is_staging; });
  std::string text = "ended, as " + cause.message();
  if (departure == Departure::kClosed) {
    text = "closed its session";
  } else if (departure == Departure::kExited && leases > 0) {
    text = "exited without releasing " + Count(leases, "lease");
    ++abandoned_sessions_;
  }
  text += fmt::format(": {} reclaimed", FormatBytes(session.HeldBytes()));
  LogWithFields(leases > 0 ? Severity::kInfo : Severity::kDebug,
                fmt::format("{} {}", session.Describe(), text),
                {{"session_id", Number(session.id)},
                 {"session", session.name},
                 {"pid", uint64_t{session.caller.pid}},
                 {"uid", uint64_t{session.caller.uid}}});
  if (leases > 0 || cause.reason() == v1::REASON_REVOKED) {
    context_.events.Add(text, &session);
  }
}

void Broker::EndSession(SessionId id, const Error& cause, Departure departure) {
  const auto open = open_sessions_.extract(id);
  if (open.empty()) {
    return;
  }
  const std::shared_ptr<Session>& session = open.mapped();
  session->ended = MakeError(cause.reason(), "the session ended, as " + cause.message());
  context_.journal.Erase(JournalKey(id));
  TellOfEnd(*session, cause, departure);
  session->observer->Ended(cause);
  for (const auto& [name, alias] : std::exchange(session->aliases, {})) {
    context_.journal.Erase(JournalKey(alias));
  }
  // Abandoning a request may remove it from the session, but removes no other.
  for (const auto& [number, request] : std::multimap(session->requests.All())) {
    request->Abandon(*session->ended);
  }
  sequences_.EndAll(id);
  for (const auto& [lease_id, lease] : std::map(session->leases)) {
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
    RemoveLentFiles(*session);
  }
  EndSession(id, MakeError(v1::REASON_CANCELLED, "its process exited"),
             exit == ClientExit::kSeen ? Departure::kExited : Departure::kUnknown);
  for (const auto& [lease_id, lease] : std::map(session->leases)) {
    lease->TakeBack();
  }
}

void Broker::EndAllSessions() {
  for (const std::shared_ptr<Session>& session : context_.sessions.All()) {
    EndSession(session->id, MakeError(v1::REASON_SHUTTING_DOWN, "the daemon is stopping"));
  }
}

Result<> Broker::Revoke(const v1::RevokeRequest& request) {
  if (request.has_lease_id()) {
    const auto region = regions_.all.find(LeaseId{request.lease_id()});
    if (region == regions_.all.end() || !region->second->IsLeased()) {
      return Fail(v1::REASON_LEASE_UNKNOWN, "no session holds a lease {}", request.lease_id());
    }
    region->second->Revoke("an administrator revoked it");
    return {};
  }
  if (!request.has_session_id()) {
    return Fail(v1::REASON_INVALID_REQUEST, "name a lease or a session to revoke");
  }
  const std::shared_ptr<Session> session = context_.sessions.Find(SessionId{request.session_id()});
  if (session == nullptr || session->ended) {
    return Fail(v1::REASON_SESSION_UNKNOWN, "there is no open session {}", request.session_id());
  }
  if (session->awaiting_resume) {
    revoked_tokens_.insert(session->token);
  }
  EndSession(session->id, MakeError(v1::REASON_REVOKED, "an administrator revoked it"));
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

}  // namespace tensorlease::daemon
