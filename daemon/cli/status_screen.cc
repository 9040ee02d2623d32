#include "cli/status_screen.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "cli/status_tables.h"
#include "cli/status_verdict.h"
#include "cli/status_words.h"

namespace tensorlease::daemon {
namespace {

using Status = v1::GetStatusResponse;

std::string Verdict(const Status& status) {
  if (const auto problem = FindProblem(status)) {
    return "DEGRADED  " + *problem;
  }
  uint64_t held = 0;
  for (const v1::MemoryStatus& memory : status.memory()) {
    held += memory.leased_bytes() + memory.draining_bytes();
  }
  // An older daemon sends no counts.
  const uint64_t sessions = std::max<uint64_t>(status.session_count(), status.sessions_size());
  const uint64_t leases = std::max<uint64_t>(status.lease_count(), status.leases_size());
  return fmt::format("HEALTHY   {}, {}, {} held{}", Count(sessions, "session"),
                     Count(leases, "lease"), FormatBytes(held),
                     status.upstream().copying_reason().empty() ? "" : ", copying");
}

std::string UpstreamLine(const Status& status) {
  const v1::UpstreamStatus& upstream = status.upstream();
  std::vector<std::string> facts = {upstream.ready() ? "ready" : "not ready", upstream.address()};
  if (upstream.tls()) {
    facts.emplace_back("TLS");
  }
  if (!upstream.version().empty()) {
    facts.push_back("Triton " + upstream.version());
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
  if (!status.cuda_unavailable().empty()) {
    lines.push_back("gpu       " + status.cuda_unavailable());
  }
  lines.push_back(fmt::format("daemon    {}  pid {}  up {}", status.version(), status.pid(),
                              Age(status.uptime_ms())));
  lines.push_back(fmt::format("requests  {} over gRPC, {} over HTTP, {} on streams, {} shed",
                              counters.grpc_requests(), counters.http_requests(),
                              counters.stream_requests(), counters.shed_requests()));
  std::ranges::transform(lines, lines.begin(), Printable);
  return fmt::format("{}\n", fmt::join(lines, "\n"));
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

}  // namespace

std::string FormatStatus(const Status& status, const StatusView& view) {
  const Status picked = view.filter.Apply(status);
  std::vector<std::string> blocks = {
      Summary(status),
      MemoryTable(status),
      ModelTable(status, view.all_rows),
      SessionTable(picked, view.all_rows) + Omissions(status, picked, view.filter),
      LeaseTable(picked, view.all_rows),
      EventTable(picked, view.all_rows)};
  std::erase(blocks, "");
  return fmt::format("{}", fmt::join(blocks, "\n"));
}

}  // namespace tensorlease::daemon
