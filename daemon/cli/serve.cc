#include "service/serve.h"

#include "base/text.h"
#include "cli/commands.h"

namespace tensorlease::daemon {
namespace {

Result<Config> ReadAgain(const SettingFlags& flags) {
  // Do not reload from a pipe. It would now read as an empty file, and so lift every limit.
  if (ReadsOnlyOnce(flags)) {
    return Fail(v1::REASON_INVALID_REQUEST,
                "{} is not a file, so it cannot be read again. Restart the daemon instead.",
                Quoted(*flags.file));
  }
  return EffectiveConfig(flags);
}

}  // namespace

Result<Exit> RunServe(const SettingFlags& flags) {
  auto config = EffectiveConfig(flags);
  RETURN_IF_ERROR(config);
  RETURN_IF_ERROR(Serve(*config, [&flags] { return ReadAgain(flags); }));
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
