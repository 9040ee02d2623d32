#include "cli/status_screen.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <vector>

#include "base/text.h"
#include "cli/table.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

using Status = v1::GetStatusResponse;

std::string Size(uint64_t bytes) {
  return bytes == 0 ? "0" : FormatBytes(bytes);
}

std::string Age(uint64_t millis) {
  return millis < 1000 ? "<1s" : FormatDuration(std::chrono::seconds(millis / 1000));
}

std::string Count(size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

// "GPU-3f2a5c1e": enough of a UUID to find it in the table of memory.
std::string ShortMemoryName(const std::string& name) {
  return name.substr(0, name.find('-', std::string_view("GPU-").size()));
}

// Names need not be unique, so the id is always shown.
std::string SessionLabel(uint64_t id, const std::string& name) {
  return name.empty() ? fmt::format("#{}", id) : fmt::format("#{} {}", id, name);
}

std::string Verdict(const Status& status) {
  if (const auto problem = FindProblem(status)) {
    return "DEGRADED  " + *problem;
  }
  uint64_t held = 0;
  for (const v1::LeaseStatus& lease : status.leases()) {
    held += lease.byte_size();
  }
  return fmt::format("HEALTHY   {}, {}, {} held", Count(status.sessions_size(), "session"),
                     Count(status.leases_size(), "lease"), FormatBytes(held));
}

std::string UpstreamLine(const Status& status) {
  const v1::UpstreamStatus& upstream = status.upstream();
  std::vector<std::string> facts = {upstream.ready() ? "ready" : "not ready", upstream.address()};
  if (!upstream.version().empty()) {
    facts.push_back("Triton " + upstream.version());
  }
  const auto registered =
      std::ranges::count(status.leases(), "ready", &v1::LeaseStatus::registration);
  facts.push_back(
      fmt::format("{} of {} registered", registered, Count(status.leases_size(), "region")));
  return fmt::format("upstream  {}", fmt::join(facts, "  "));
}

std::string Summary(const Status& status) {
  const v1::UpstreamStatus& upstream = status.upstream();
  std::vector<std::string> lines = {Verdict(status), UpstreamLine(status)};
  if (!upstream.http_address().empty()) {
    lines.push_back(fmt::format("http      {}  {}",
                                upstream.http_in_use() ? "in use" : "not in use",
                                upstream.http_address()));
  }
  if (!status.cuda_unavailable().empty()) {
    lines.push_back("gpu       " + status.cuda_unavailable());
  }
  lines.push_back(fmt::format("daemon    {}  pid {}  up {}", status.version(), status.pid(),
                              Age(status.uptime_ms())));
  const v1::Counters& counters = status.counters();
  lines.push_back(fmt::format("requests  {} over gRPC, {} over HTTP, {} on streams, {} shed",
                              counters.grpc_requests(), counters.http_requests(),
                              counters.stream_requests(), counters.shed_requests()));
  std::ranges::transform(lines, lines.begin(), Printable);
  return fmt::format("{}\n", fmt::join(lines, "\n"));
}

std::string MemoryTable(const Status& status) {
  Table table;
  table.AddRow({"MEMORY", "LIMIT", "LEASED", "DRAINING", "WAITING", "REFUSED"});
  for (const v1::MemoryStatus& memory : status.memory()) {
    table.AddRow({memory.name(), memory.limit_bytes() == 0 ? "none" : Size(memory.limit_bytes()),
                  Size(memory.leased_bytes()), Size(memory.draining_bytes()),
                  std::to_string(memory.waiting()), std::to_string(memory.refused())});
  }
  return table.Format();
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

std::string SessionTable(const Status& status) {
  Table table;
  table.AddRow(
      {"SESSION", "PID", "USER", "LEASES", "HELD", "IN FLIGHT", "SEQUENCES", "AGE", "LAST CALL"});
  // A look-up may go over the network, and a thousand sessions may share one user.
  std::map<uint32_t, std::string> users;
  for (const v1::SessionStatus& session : status.sessions()) {
    if (!users.contains(session.uid())) {
      users[session.uid()] = UserName(session.uid());
    }
    table.AddRow({SessionLabel(session.id(), session.name()),
                  session.pid() == 0 ? "?" : std::to_string(session.pid()), users[session.uid()],
                  std::to_string(session.leases()), Size(session.held_bytes()),
                  std::to_string(session.in_flight()), std::to_string(session.sequences()),
                  Age(session.age_ms()), LastCall(session)});
  }
  return table.Format();
}

std::string LeaseTable(const Status& status) {
  std::map<uint64_t, std::string> session_names;
  for (const v1::SessionStatus& session : status.sessions()) {
    session_names[session.id()] = session.name();
  }
  Table table;
  table.AddRow({"LEASE", "SESSION", "MEMORY", "SIZE", "STATE", "REGISTRATION", "PINS", "AGE"});
  for (const v1::LeaseStatus& lease : status.leases()) {
    const std::string& fallback = lease.fallback_reason();
    table.AddRow({std::to_string(lease.id()),
                  SessionLabel(lease.session_id(), session_names[lease.session_id()]),
                  ShortMemoryName(lease.memory()), Size(lease.byte_size()), lease.state(),
                  lease.registration(), std::to_string(lease.pins()), Age(lease.age_ms()),
                  fallback.empty() ? "" : "in place of a GPU: " + fallback});
  }
  return table.Format();
}

}  // namespace

std::optional<std::string> FindProblem(const Status& status) {
  const v1::UpstreamStatus& upstream = status.upstream();
  if (!upstream.problem().empty()) {
    return upstream.problem();
  }
  if (!upstream.ready()) {
    return fmt::format("Triton at {} is not ready", upstream.address());
  }
  if (!upstream.http_problem().empty()) {
    return "inference goes over gRPC, not HTTP: " + upstream.http_problem();
  }
  return std::nullopt;
}

std::string FormatStatus(const Status& status) {
  std::vector<std::string> blocks = {Summary(status), MemoryTable(status)};
  if (!status.sessions().empty()) {
    blocks.push_back(SessionTable(status));
  }
  if (!status.leases().empty()) {
    blocks.push_back(LeaseTable(status));
  }
  return fmt::format("{}", fmt::join(blocks, "\n"));
}

}  // namespace tensorlease::daemon
