#include "broker/session/session.h"

#include "base/text.h"

namespace tensorlease::daemon {

Result<std::shared_ptr<Region>> Session::FindLease(uint64_t lease_id) const {
  if (const auto lease = leases.find(LeaseId{lease_id}); lease != leases.end()) {
    return lease->second;
  }
  if (const auto lost = lost_leases.find(LeaseId{lease_id}); lost != lost_leases.end()) {
    return Failure(lost->second);
  }
  return Fail(v1::REASON_LEASE_UNKNOWN,
              "this session holds no lease {}: it was released, or is another session's", lease_id);
}

Error LeaseLost(LeaseId id, const std::string& cause) {
  return MakeError(v1::REASON_LEASE_LOST, "lease {} is lost: {}", Number(id), cause);
}

void Session::ReportLost(LeaseId lease, const Error& error) const {
  v1::OpenSessionResponse event;
  event.mutable_leases_lost()->add_lease_ids(Number(lease));
  *event.mutable_leases_lost()->mutable_error() = error;
  observer->Notify(event);
}

std::string Session::Describe() const {
  return fmt::format("session {} ({}, pid {})", Number(id), Quoted(name), caller.pid);
}

void Session::Save(Journal& journal) const {
  saved::Item item;
  saved::Session& saved = *item.mutable_session();
  saved.set_id(Number(id));
  saved.set_token(token);
  saved.set_name(name);
  saved.set_uid(caller.uid);
  saved.set_pid(caller.pid);
  saved.set_process_mark(process_mark);
  saved.set_ended(ended.has_value());
  saved.set_process_key(process_key);
  saved.set_unit(unit);
  journal.Put(JournalKey(id), item);
}

v1::SessionStatus Session::Status(TimePoint now) const {
  v1::SessionStatus status;
  status.set_id(Number(id));
  status.set_name(name);
  status.set_pid(caller.pid);
  status.set_uid(caller.uid);
  status.set_ended(ended.has_value());
  status.set_leases(usage.Used(Resource::kLeases));
  status.set_held_bytes(HeldBytes());
  status.set_in_flight(usage.Used(Resource::kRequests));
  status.set_age_ms(Milliseconds(now - opened));
  status.set_idle_ms(Milliseconds(now - last_call));
  status.set_calls(calls);
  status.set_unit(unit);
  status.set_triton_api(!process_key.empty());
  status.set_awaiting_resume(awaiting_resume && !ended);
  *status.mutable_traffic() = traffic.Report(caller, now);
  return status;
}

std::shared_ptr<Session> SessionIndex::Add(SessionId id, const ClientIdentity& client) {
  const auto remove = [this](const Session* gone) {
    by_id_.erase(gone->id);
    by_token_.erase(gone->token);
    delete gone;
  };
  const std::shared_ptr<Session> session(new Session{client, id}, remove);
  by_id_.emplace(session->id, session);
  Expect(by_token_.emplace(session->token, session).second, "tokens are unique");
  return session;
}

std::vector<std::shared_ptr<Session>> SessionIndex::All() const {
  std::vector<std::shared_ptr<Session>> sessions;
  sessions.reserve(by_id_.size());
  for (const auto& [id, session] : by_id_) {
    sessions.push_back(session.lock());
  }
  return sessions;
}

}  // namespace tensorlease::daemon
