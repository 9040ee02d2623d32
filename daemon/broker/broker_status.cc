// The broker's status reports. They scan the requests in flight on demand, so that reporting adds
// no cost to a request.
#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/log.h"
#include "base/text.h"
#include "broker/broker.h"

namespace tensorlease::daemon {
namespace {

// How long its model has been silent, if that is too long.
std::optional<Duration> StuckFor(const Request& request, const Config& config, TimePoint now) {
  const std::optional<TimePoint> since = request.SilentSince();
  if (!since) {
    return std::nullopt;
  }
  const Duration limit =
      SettingsFor(config, request.GetJob().model).stuck_after.value_or(config.stuck_after);
  const Duration silence = now - *since;
  return limit > Duration::zero() && silence >= limit ? std::optional(silence) : std::nullopt;
}

void AddInFlight(const Request& request, std::optional<Duration> stuck_for, TimePoint now,
                 v1::Traffic& traffic) {
  traffic.set_in_flight(traffic.in_flight() + 1);
  traffic.set_oldest_ms(std::max(traffic.oldest_ms(), Milliseconds(now - request.Started())));
  if (!stuck_for) {
    return;
  }
  traffic.set_stuck(traffic.stuck() + 1);
  if (Milliseconds(*stuck_for) >= traffic.stuck_ms()) {
    traffic.set_stuck_ms(Milliseconds(*stuck_for));
    traffic.set_stuck_model(request.Tally()->Name());
  }
}

void ReportMemory(const Regions& regions, const Caller& caller, bool brief,
                  v1::GetStatusResponse& status) {
  const BrokerContext& context = regions.context;
  std::map<std::string, uint64_t> draining;
  for (const auto& [id, region] : regions.all) {
    // Borrowed memory is in no pool.
    if (region->IsDraining() && !region->IsBorrowed()) {
      draining[region->Terms().pool.name] += region->Terms().AllocatedBytes();
    }
    if (!brief && caller.MaySee(region->Owner().caller)) {
      *status.add_leases() = region->Status();
    }
  }
  for (const auto& [name, use] : context.quotas.Pools()) {
    v1::MemoryStatus& memory = *status.add_memory();
    memory.set_name(name);
    const auto limit = name == kHostPool ? context.config.limits.total.memory : use.limit;
    memory.set_limit_bytes(limit.value_or(0));
    memory.set_leased_bytes(use.bytes.Used() - draining[name]);
    memory.set_draining_bytes(draining[name]);
    memory.set_refused(use.refused);
    memory.set_waiting(context.waiting_room.CountWaitingFor(use.bytes));
    if (const auto& last = use.last_refused) {
      v1::Refusal& refusal = *memory.mutable_last_refusal();
      refusal.set_age_ms(Milliseconds(context.scheduler.Now() - last->when));
      refusal.set_byte_size(last->byte_size);
      if (caller.MaySee(last->caller)) {
        refusal.set_session_id(Number(last->session));
        refusal.set_session_name(last->name);
      }
    }
  }
  auto& pools = *status.mutable_memory();
  // The host's comes first.
  const auto host = std::ranges::find(pools, kHostPool, &v1::MemoryStatus::name);
  std::rotate(pools.begin(), host, std::next(host));
  status.set_lease_count(regions.all.size());
  status.mutable_counters()->set_registrations(regions.registrations);
  status.set_cuda_asked_for(regions.cuda_asked_for);
  const std::string problem = context.cuda_memory.Problem();
  status.set_cuda_unavailable(problem.empty() ? regions.cuda_problem : problem);
}

}  // namespace

void Broker::NoteTurnedAway(const Caller& caller, const std::string& token,
                            const std::string& model, const Error& error) {
  const std::shared_ptr<Session> session = AuthenticateIfGiven(caller, token).value_or(nullptr);
  const TimePoint now = context_.scheduler.Now();
  requests_.stats.Of(model, context_.upstream.HasModel(model))
      .AddEnding({.model = model,
                  .caller = caller,
                  .session = session.get(),
                  .arrived = now,
                  .ended = now,
                  .ending = EndingFor(error.reason()),
                  .error = &error});
}

void Broker::ReviewRequests() {
  const TimePoint now = context_.scheduler.Now();
  requests_.stats.SumUpLog(now);
  const auto tell = [this](Severity severity, const std::string& model, const std::string& text) {
    const std::string line = fmt::format("{} {}", ModelInWords(model), text);
    LogWithFields(severity, line, {{"model", model}});
    context_.events.Add(line);
  };
  std::set<std::string> stuck;
  for (const std::shared_ptr<Request>& request : requests_.unsettled) {
    const std::optional<Duration> silence = StuckFor(*request, context_.config, now);
    if (!silence) {
      continue;
    }
    const std::string& model = request->Tally()->Name();
    if (stuck.insert(model).second && !stuck_models_.contains(model)) {
      tell(Severity::kWarning, model,
           "is stuck: Triton has been silent on a request for " + FormatDuration(*silence));
    }
  }
  for (const std::string& model : std::exchange(stuck_models_, stuck)) {
    if (!stuck.contains(model)) {
      tell(Severity::kInfo, model, "is no longer stuck");
    }
  }
}

void Broker::ReportInFlight(v1::GetStatusResponse& status) const {
  std::unordered_map<std::string_view, v1::Traffic*> of_model;
  for (v1::ModelStatus& model : *status.mutable_models()) {
    of_model[model.name()] = model.mutable_traffic();
  }
  std::unordered_map<uint64_t, v1::Traffic*> of_session;
  for (v1::SessionStatus& session : *status.mutable_sessions()) {
    of_session[session.id()] = session.mutable_traffic();
  }
  const TimePoint now = context_.scheduler.Now();
  for (const std::shared_ptr<Request>& request : requests_.unsettled) {
    const std::optional<Duration> stuck_for = StuckFor(*request, context_.config, now);
    const auto add_to = [&](const auto& rows, auto key) {
      if (const auto row = rows.find(key); row != rows.end()) {
        AddInFlight(*request, stuck_for, now, *row->second);
      }
    };
    const ModelTally* tally = request->Tally();
    add_to(of_model, std::string_view(tally != nullptr ? tally->Name() : request->GetJob().model));
    add_to(of_session, Number(request->Owner()));
  }
}

void Broker::Report(const Caller& caller, v1::GetStatusResponse& status, bool brief,
                    uint64_t unix_time_ms) const {
  if (!brief) {
    for (const std::shared_ptr<Session>& session : context_.sessions.All()) {
      if (caller.MaySee(session->caller)) {
        v1::SessionStatus& row = *status.add_sessions();
        row = session->Status(context_.scheduler.Now());
        row.set_sequences(sequences_.Count(session->id));
      }
    }
    context_.events.Report(caller, unix_time_ms, status);
  }
  status.set_session_count(context_.sessions.Count());
  ReportMemory(regions_, caller, brief, status);
  requests_.stats.Report(caller, context_.scheduler.Now(), status);
  ReportInFlight(status);
  status.mutable_counters()->set_shed_requests(requests_.shed);
  status.mutable_counters()->set_abandoned_sessions(abandoned_sessions_);
}

}  // namespace tensorlease::daemon
