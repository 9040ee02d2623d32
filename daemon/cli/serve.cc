#include "service/serve.h"

#include "cli/commands.h"

namespace tensorlease::daemon {

Result<Exit> RunServe(const SettingFlags& flags) {
  auto config = EffectiveConfig(flags);
  RETURN_IF_ERROR(config);
  RETURN_IF_ERROR(Serve(*config));
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
