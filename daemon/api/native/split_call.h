#pragma once

#include <functional>

#include "api/native/split.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {

// Sends the batches of a request, and joins their replies into one, as Triton::Submit does for a
// whole request. No further batch goes once one has failed, or `given_up` is true. `done` runs when
// all that went have been answered, so its error says whether they have settled.
Task SendInBatches(Scheduler& scheduler, Triton& triton, const Split& split, Submission whole,
                   std::function<bool()> given_up, Function<void(TritonReply)> done);

}  // namespace tensorlease::daemon
