#include "service/serve.h"

#include "base/text.h"
#include "cli/commands.h"
#include "config/spelling.h"

namespace tensorlease::daemon {
namespace {

Result<Config> ReadAgain(const SettingFlags& flags) {
  // Do not reload from a pipe. It would now read as an empty file, and so lift every limit.
  if (ReadsOnlyOnce(flags)) {
    return Mistake("{} is not a file, so it cannot be read again. Restart the daemon instead.",
                   Quoted(*flags.file));
  }
  return EffectiveConfig(flags);
}

}  // namespace

Result<Exit> RunServe(const Options& options) {
  auto config = EffectiveConfig(options.settings);
  RETURN_IF_ERROR(config);
  RETURN_IF_ERROR(Serve(*config, [&options] { return ReadAgain(options.settings); }));
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
