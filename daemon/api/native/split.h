// A request with more rows than its model takes at once goes to Triton as several batches. They are
// slices of the same memory, so to the broker it stays one request, with one set of pins.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "api/context.h"

namespace tensorlease::daemon {

// For each BYTES input, the offset of every batch, followed by the end of the last.
using StringOffsets = std::map<std::string, std::vector<uint64_t>>;

// Adds the offsets of a BYTES input, whose size must be exact. Blocks.
Result<> FindBatches(const v1::Tensor& input, const Model& model, const Pins& pins,
                     StringOffsets& offsets);

// Sends the batches of a request, and joins their replies into one. Each output slice must have
// exactly the size that the model declares. It sends no more batches once one has failed or the
// caller has gone. `done` runs when every batch that was sent has been answered, so its error says
// whether they have settled.
Task SendInBatches(ApiContext& context, Request& request, const Model& model,
                   const StringOffsets& offsets, Submission whole,
                   Function<void(TritonReply)> done);

}  // namespace tensorlease::daemon
