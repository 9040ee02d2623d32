// What all parts of the broker share.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "broker/events.h"
#include "broker/journal.h"
#include "broker/lease/throttle.h"
#include "broker/memory.h"
#include "broker/quota/waiting_room.h"
#include "broker/upstream.h"
#include "config/config.h"

namespace tensorlease::daemon {

// What is handed to the broker.
struct BrokerParts {
  Scheduler& scheduler;
  Upstream& upstream;
  Memory& host_memory;
  Memory& cuda_memory;
  Journal& journal;
  const Config& config;
  // The prefix of every new region's name. It is unique to this run of this daemon.
  std::string name_prefix;
  // Keeps the sequence ids and keys that are picked apart from those of other daemons.
  uint64_t seed = 0;
  // Returns an unpredictable number.
  std::function<uint64_t()> new_secret;
  FileOpener open_clients_file;
};

struct BrokerContext : BrokerParts {
  Events events{scheduler};
  Quotas quotas{config.limits};
  SessionIndex sessions;
  WaitingRoom waiting_room{scheduler, sessions, quotas};
  const Pool host_pool = host_memory.Locate("").value();
  // Half of libuv's pool.
  Throttle gpu_workers{scheduler, 2};
};

}  // namespace tensorlease::daemon
