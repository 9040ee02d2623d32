#include "cli/commands.h"
#include "config/config_file.h"

namespace tensorlease::daemon {

Result<Exit> RunCheckConfig(const SettingFlags& flags) {
  auto config = EffectiveConfig(flags);
  RETURN_IF_ERROR(config);
  fmt::print("{}", FormatConfig(*config));
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
