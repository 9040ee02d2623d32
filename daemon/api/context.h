// What all methods of both APIs share.
#pragma once

#include <atomic>

#include "api/outputs.h"
#include "broker/broker.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {

struct ApiContext {
  Loop& loop;
  Triton& triton;
  Broker& broker;
  const Config& config;
  Function<v1::GetStatusResponse(const Caller&, bool brief)> report;
  // The bytes that are being copied, and that have been, because Triton cannot map their regions.
  Account copying;
  std::atomic<uint64_t> copied_bytes = 0;
  Account read_ahead;
  uint64_t streams_opened = 0;
  Declarations declarations;
  // The same for the models that have returned large inline outputs through Triton's API.
  Declarations large_outputs;
};

}  // namespace tensorlease::daemon
