#include "service/serve.h"

#include "base/text.h"
#include "cli/commands.h"
#include "config/spelling.h"

namespace tensorlease::daemon {

Result<Exit> RunServe(const Options& options) {
  const auto read_again = [&flags = options.settings]() -> Result<Config> {
    // Do not reload from a pipe. It would now read as an empty file, and so lift every limit.
    if (ReadsOnlyOnce(flags)) {
      return Mistake("{} is not a file, so it cannot be read again. Restart the daemon instead.",
                     Quoted(flags.file));
    }
    return EffectiveConfig(flags);
  };
  ASSIGN_OR_RETURN(config, EffectiveConfig(options.settings));
  RETURN_IF_ERROR(Serve(config, read_again));
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
