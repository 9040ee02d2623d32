#pragma once

#include <functional>

#include "api/native/split.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {

// Sends the batches of a request, and joins their replies into one. It sends no more batches once
// one has failed or `given_up` is true. `done` runs when every batch that was sent has been
// answered, so its error says whether they have settled.
Task SendInBatches(Scheduler& scheduler, Triton& triton, const Split& split, Submission whole,
                   std::function<bool()> given_up, Function<void(TritonReply)> done);

}  // namespace tensorlease::daemon
