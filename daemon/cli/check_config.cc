#include <cstdio>

#include "cli/commands.h"
#include "cli/terminal.h"
#include "config/config_file.h"
#include "memory/host_memory.h"

namespace tensorlease::daemon {

Result<Exit> RunCheckConfig(const Options& options) {
  ASSIGN_OR_RETURN(config, EffectiveConfig(options.settings));
  fmt::print("{}", FormatConfig(config));
  RETURN_IF_ERROR(FlushOutput());
  const uint64_t limit = config.limits.total.memory.value_or(DefaultHostLimit());
  for (const std::string& warning : HostMemoryWarnings(limit)) {
    fmt::print(stderr, "tensorlease: warning: {}\n", warning);
  }
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
