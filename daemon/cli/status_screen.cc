#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <ctime>
#include <functional>
#include <map>
#include <tuple>
#include <vector>

#include "base/request_counts.h"
#include "base/result.h"
#include "cli/status_report.h"
#include "cli/terminal.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

using Status = v1::GetStatusResponse;

std::string Verdict(const Status& status) {
  if (const auto problem = FindProblem(status)) {
    return "DEGRADED  " + *problem;
  }
  uint64_t held = 0;
  for (const v1::MemoryStatus& memory : status.memory()) {
    held += BytesInUse(memory);
  }
  return fmt::format("HEALTHY   {}, {}, {} held{}", Count(status.session_count(), "session"),
                     Count(status.lease_count(), "lease"), FormatBytes(held),
                     status.upstream().copying_reason().empty() ? "" : ", copying");
}

std::string UpstreamLine(const Status& status) {
  const v1::UpstreamStatus& upstream = status.upstream();
  const bool is_ready = upstream.ready() && upstream.readiness_problem().empty();
  std::vector<std::string> facts = {is_ready ? "ready" : "not ready", upstream.address()};
  if (upstream.tls()) {
    facts.emplace_back("TLS");
  }
  if (!upstream.version().empty()) {
    facts.push_back(ServerWithVersion(upstream.other_server(), upstream.version()));
  }
  if (upstream.copying_reason().empty()) {
    const auto registered =
        std::ranges::count(status.leases(), "ready", &v1::LeaseStatus::registration);
    facts.push_back(
        fmt::format("{} of {} registered", registered, Count(status.leases_size(), "region")));
  }
  return fmt::format("upstream  {}", fmt::join(facts, "  "));
}

std::string Summary(const Status& status) {
  const v1::UpstreamStatus& upstream = status.upstream();
  const v1::Counters& counters = status.counters();
  std::vector<std::string> lines = {Verdict(status)};
  for (const std::string& warning : FindWarnings(status)) {
    lines.push_back("warning   " + warning);
  }
  lines.push_back(UpstreamLine(status));
  if (!upstream.copying_reason().empty()) {
    lines.push_back(fmt::format("copying   {} so far, because {}",
                                FormatBytes(counters.copied_bytes()), upstream.copying_reason()));
  }
  if (!upstream.http_address().empty()) {
    lines.push_back(fmt::format("http      {}  {}",
                                upstream.http_in_use() ? "in use" : "not in use",
                                upstream.http_address()));
  }
  if (status.cuda_asked_for() && !status.cuda_unavailable().empty()) {
    lines.push_back("gpu       " + status.cuda_unavailable());
  }
  for (const v1::UpstreamGpu& gpu : upstream.gpus()) {
    if (!gpu.doubt().empty()) {
      lines.push_back("gpu       " + gpu.doubt());
    }
  }
  lines.push_back(fmt::format("daemon    {}  pid {}  up {}", status.version(), status.pid(),
                              Age(status.uptime_ms())));
  lines.push_back(fmt::format("requests  {} over gRPC, {} over HTTP, {} on streams, {} shed",
                              counters.grpc_requests(), counters.http_requests(),
                              counters.stream_requests(), counters.shed_requests()));
  std::ranges::transform(lines, lines.begin(), Printable);
  return fmt::format("{}\n", fmt::join(lines, "\n"));
}

std::string Size(uint64_t bytes) {
  return bytes == 0 ? "0" : FormatBytes(bytes);
}

std::string Percentiles(const v1::Latency& latency) {
  if (latency.p99_us() == 0) {
    return "-";
  }
  return fmt::format("{} / {}", FormatDuration(DurationFromMicros(latency.p50_us())),
                     FormatDuration(DurationFromMicros(latency.p99_us())));
}

std::string Rate(const v1::Traffic& traffic) {
  const double rate = traffic.requests_per_second();
  return fmt::format("{:.{}f}/s", rate, rate > 0 && rate < 10 ? 1 : 0);
}

// With the age of the oldest, once that is worth a look.
std::string InFlight(uint32_t count, const v1::Traffic& traffic) {
  return traffic.oldest_ms() < 1000 ? std::to_string(count)
                                    : fmt::format("{} ({})", count, Age(traffic.oldest_ms()));
}

bool IsInTrouble(const v1::Traffic& traffic) {
  return traffic.stuck() > 0 || traffic.failing();
}

// The words, behind a mark if the requests are in trouble.
std::string Marked(const v1::Traffic& traffic, const std::string& words) {
  const std::string mark = traffic.stuck() > 0 ? "STUCK " : "FAILING ";
  return IsInTrouble(traffic) ? mark + words : words;
}

// "7 timed out, 2 cancelled": all but the answered ones.
std::string DescribeEndings(const v1::RequestCounts& counts) {
  std::vector<std::string> parts;
  for (int index = 0; index < counts.GetDescriptor()->field_count(); ++index) {
    const auto* field = counts.GetDescriptor()->field(index);
    const uint64_t count = counts.GetReflection()->GetUInt64(counts, field);
    if (count > 0 && field->number() != v1::RequestCounts::kAnsweredFieldNumber) {
      std::ranges::replace(parts.emplace_back(fmt::format("{} {}", count, field->name())), '_',
                           ' ');
    }
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string LastError(const v1::Traffic& traffic) {
  constexpr size_t kMostBytes = 60;
  const v1::FailedRequest& last = traffic.last_failure();
  return traffic.has_last_failure()
             ? fmt::format("{} ago: {}", Age(last.age_ms()), Abridged(last.message(), kMostBytes))
             : "";
}

std::string LastCall(const v1::SessionStatus& session) {
  if (session.ended()) {
    return "ended, draining";
  }
  if (session.awaiting_resume()) {
    return "awaiting resume";
  }
  return session.idle_ms() < 1000 ? "now" : Age(session.idle_ms()) + " ago";
}

std::string Remark(const v1::LeaseStatus& lease) {
  if (lease.shared_with() > 0) {
    return fmt::format("borrowed {}, SHARED with {}", lease.path(),
                       Count(lease.shared_with(), "other session"));
  }
  if (lease.borrowed()) {
    return lease.path().empty() ? "borrowed" : "borrowed " + lease.path();
  }
  return lease.fallback_reason().empty() ? "" : "in place of a GPU: " + lease.fallback_reason();
}

// In local time, with the date if it was over half a day ago.
std::string TimeOf(const v1::Event& event) {
  constexpr std::time_t kHalfADay = 12 * 60 * 60;
  const auto then = static_cast<std::time_t>(event.unix_time_ms() / 1000);
  return std::time(nullptr) - then < kHalfADay ? fmt::format("{:%T}", fmt::localtime(then))
                                               : fmt::format("{:%F %T}", fmt::localtime(then));
}

// Adds at most `most` rows to the heading, in falling order of weight; equals stay as they came.
template <typename Row>
std::string RankedTable(std::vector<Cells> table,
                        const google::protobuf::RepeatedPtrField<Row>& rows, int most, auto weight,
                        auto cells) {
  std::multimap<decltype(weight(Row())), const Row*, std::greater<>> ranking;
  for (const Row& row : rows) {
    ranking.emplace(weight(row), &row);
  }
  for (int shown = 0; shown < most && !ranking.empty(); ++shown) {
    table.push_back(cells(*ranking.extract(ranking.begin()).mapped()));
  }
  const std::string rest = fmt::format("... and {} more, which --all shows\n", ranking.size());
  return rows.empty() ? "" : FormatTable(std::move(table)) + (ranking.empty() ? "" : rest);
}

std::string MemoryTable(const Status& status) {
  std::vector<Cells> rows = {{"MEMORY", "LIMIT", "LEASED", "DRAINING", "WAITING", "REFUSED"}};
  for (const v1::MemoryStatus& memory : status.memory()) {
    rows.push_back({memory.name(), memory.limit_bytes() == 0 ? "none" : Size(memory.limit_bytes()),
                    Size(memory.leased_bytes()), Size(memory.draining_bytes()),
                    std::to_string(memory.waiting()), std::to_string(memory.refused())});
  }
  return status.memory().empty() ? "" : FormatTable(rows);
}

std::string ModelTable(const Status& status, int most) {
  const auto weight = [](const v1::ModelStatus& model) {
    const v1::Traffic& traffic = model.traffic();
    return std::tuple(IsInTrouble(traffic), traffic.requests_per_second(),
                      CountAll(traffic.total()));
  };
  const auto cells = [](const v1::ModelStatus& model) {
    const v1::Traffic& traffic = model.traffic();
    return Cells(
        {model.name().empty() ? "(others)" : model.name(),
         std::to_string(CountAll(traffic.total())), std::to_string(CountFailures(traffic.total())),
         Rate(traffic), InFlight(traffic.in_flight(), traffic), Percentiles(model.daemon_time()),
         Percentiles(model.upstream_time()), Marked(traffic, DescribeEndings(traffic.total()))});
  };
  return RankedTable({{"MODEL", "REQUESTS", "FAILED", "RATE", "IN FLIGHT", "DAEMON P50 / P99",
                       "TRITON P50 / P99"}},
                     status.models(), most, weight, cells);
}

std::string SessionTable(const Status& status, int most) {
  const bool any_unit = std::ranges::any_of(
      status.sessions(), [](const v1::SessionStatus& session) { return !session.unit().empty(); });
  const bool any_error = std::ranges::any_of(
      status.sessions(),
      [](const v1::SessionStatus& session) { return session.traffic().has_last_failure(); });
  const auto weight = [](const v1::SessionStatus& session) {
    return std::pair(IsInTrouble(session.traffic()), session.held_bytes());
  };
  // A look-up may go over the network, and a thousand sessions may share one user.
  std::map<uint32_t, std::string> users;
  const auto cells = [&](const v1::SessionStatus& session) {
    if (!users.contains(session.uid())) {
      users[session.uid()] = UserName(session.uid());
    }
    const v1::Traffic& traffic = session.traffic();
    return Cells({SessionLabel(session.id(), session.name()),
                  session.pid() == 0 ? "?" : std::to_string(session.pid()), users[session.uid()],
                  any_unit && session.unit().empty() ? "-" : session.unit(),
                  std::to_string(session.leases()), Size(session.held_bytes()), Rate(traffic),
                  std::to_string(CountFailures(traffic.total())),
                  InFlight(session.in_flight(), traffic), std::to_string(session.sequences()),
                  Age(session.age_ms()), LastCall(session),
                  session.triton_api() ? "Triton API" : "", Marked(traffic, LastError(traffic))});
  };
  return RankedTable(
      {{"SESSION", "PID", "USER", any_unit ? "UNIT" : "", "LEASES", "HELD", "RATE", "FAILED",
        "IN FLIGHT", "SEQUENCES", "AGE", "LAST CALL", "", any_error ? "LAST ERROR" : ""}},
      status.sessions(), most, weight, cells);
}

std::string LeaseTable(const Status& status, int most) {
  std::map<uint64_t, std::string> session_names;
  for (const v1::SessionStatus& session : status.sessions()) {
    session_names[session.id()] = session.name();
  }
  const auto weight = [](const v1::LeaseStatus& lease) {
    const bool unusual = lease.shared_with() > 0 || lease.state() != "leased";
    return std::pair(unusual, lease.byte_size());
  };
  const auto cells = [&](const v1::LeaseStatus& lease) {
    return Cells({std::to_string(lease.id()),
                  SessionLabel(lease.session_id(), session_names[lease.session_id()]),
                  ShortMemoryName(lease.memory()), Size(lease.byte_size()), lease.state(),
                  lease.registration(), std::to_string(lease.pins()), Age(lease.age_ms()),
                  Remark(lease)});
  };
  return RankedTable(
      {{"LEASE", "SESSION", "MEMORY", "SIZE", "STATE", "REGISTRATION", "PINS", "AGE"}},
      status.leases(), most, weight, cells);
}

std::string EventTable(const Status& status, int most) {
  // They come newest first, whatever the wall clock did between them.
  const auto weight = [](const v1::Event& /*event*/) { return 0; };
  const auto cells = [](const v1::Event& event) { return Cells{TimeOf(event), event.text()}; };
  return RankedTable({}, status.events(), most, weight, cells);
}

// Says why sessions are missing from the screen, if any are.
std::string Omissions(const Status& status, const Status& picked, const SessionFilter& filter) {
  std::string text = !filter.PicksAll() && picked.sessions().empty() ? "No session matches.\n" : "";
  const uint64_t visible = status.sessions_size();
  if (status.session_count() > visible) {
    text += fmt::format("Only an administrator sees the {} of other users.\n",
                        Count(status.session_count() - visible, "session"));
  }
  return text;
}

template <typename Row>
void KeepIf(google::protobuf::RepeatedPtrField<Row>& rows, auto keep) {
  rows.erase(std::remove_if(rows.begin(), rows.end(), std::not_fn(keep)), rows.end());
}

}  // namespace

Status SessionFilter::Apply(Status status) const {
  if (PicksAll()) {
    return status;
  }
  const auto picks_process = [this](const auto& row) {
    return (pids.empty() || pids.contains(row.pid())) && (uids.empty() || uids.contains(row.uid()));
  };
  const auto picks_number = [this](uint64_t id) {
    const std::string number = std::to_string(id);
    return sessions.empty() || sessions.contains(number) || sessions.contains('#' + number);
  };
  KeepIf(*status.mutable_sessions(), [&](const v1::SessionStatus& session) {
    return picks_process(session) &&
           (picks_number(session.id()) || sessions.contains(session.name()));
  });
  std::set<uint64_t> picked;
  for (const v1::SessionStatus& session : status.sessions()) {
    picked.insert(session.id());
  }
  KeepIf(*status.mutable_leases(),
         [&](const v1::LeaseStatus& lease) { return picked.contains(lease.session_id()); });
  // An event may be about a session that is gone.
  KeepIf(*status.mutable_events(), [&](const v1::Event& event) {
    return event.session_id() != 0 && picks_process(event) &&
           (picks_number(event.session_id()) || picked.contains(event.session_id()));
  });
  return status;
}

std::string FormatStatus(const Status& status, const StatusView& view) {
  const Status picked = view.filter.Apply(status);
  const int most_rows = view.all_rows ? INT_MAX : 20;
  const int most_events = view.all_rows ? INT_MAX : 10;
  std::vector<std::string> blocks = {
      Summary(status),
      MemoryTable(status),
      ModelTable(status, most_rows),
      SessionTable(picked, most_rows) + Omissions(status, picked, view.filter),
      LeaseTable(picked, most_rows),
      EventTable(picked, most_events)};
  std::erase(blocks, "");
  return fmt::format("{}", fmt::join(blocks, "\n"));
}

}  // namespace tensorlease::daemon
