#include <algorithm>

#include "cli/status_screen.h"

namespace tensorlease::daemon {
namespace {

template <typename Row, typename Predicate>
void KeepIf(google::protobuf::RepeatedPtrField<Row>& rows, Predicate keep) {
  rows.erase(std::remove_if(rows.begin(), rows.end(), [&](const Row& row) { return !keep(row); }),
             rows.end());
}

bool PicksProcess(const SessionFilter& filter, uint32_t pid, uint32_t uid) {
  return (filter.pids.empty() || filter.pids.contains(pid)) &&
         (filter.uids.empty() || filter.uids.contains(uid));
}

bool PicksNumber(const SessionFilter& filter, uint64_t session_id) {
  const std::string number = std::to_string(session_id);
  return filter.sessions.empty() || filter.sessions.contains(number) ||
         filter.sessions.contains('#' + number);
}

}  // namespace

v1::GetStatusResponse SessionFilter::Apply(v1::GetStatusResponse status) const {
  if (PicksAll()) {
    return status;
  }
  KeepIf(*status.mutable_sessions(), [this](const v1::SessionStatus& session) {
    return PicksProcess(*this, session.pid(), session.uid()) &&
           (PicksNumber(*this, session.id()) || sessions.contains(session.name()));
  });
  std::set<uint64_t> picked;
  for (const v1::SessionStatus& session : status.sessions()) {
    picked.insert(session.id());
  }
  KeepIf(*status.mutable_leases(),
         [&](const v1::LeaseStatus& lease) { return picked.contains(lease.session_id()); });
  // An event may be about a session that is gone.
  KeepIf(*status.mutable_events(), [&](const v1::Event& event) {
    return event.session_id() != 0 && PicksProcess(*this, event.pid(), event.uid()) &&
           (PicksNumber(*this, event.session_id()) || picked.contains(event.session_id()));
  });
  return status;
}

}  // namespace tensorlease::daemon
