#include "service/status_line.h"

#include <fmt/format.h>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

std::string Counted(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string Describe(const v1::UpstreamStatus& upstream) {
  if (!upstream.problem().empty()) {
    return upstream.problem();
  }
  return upstream.ready() ? fmt::format("Triton at {} is ready", upstream.address())
                          : fmt::format("Waiting for Triton at {}", upstream.address());
}

}  // namespace

std::string StatusLine(const v1::GetStatusResponse& status) {
  std::string line = fmt::format("{}; {}, {}", Describe(status.upstream()),
                                 Counted(status.session_count(), "session"),
                                 Counted(status.lease_count(), "lease"));
  for (const v1::MemoryStatus& memory : status.memory()) {
    if (memory.name() == "host") {
      line +=
          fmt::format(", {} of {}", FormatBytes(memory.leased_bytes() + memory.draining_bytes()),
                      FormatBytes(memory.limit_bytes()));
    }
  }
  if (!status.warnings().empty()) {
    line += fmt::format("; {}: see tensorlease status", Counted(status.warnings_size(), "warning"));
  }
  return line;
}

}  // namespace tensorlease::daemon
