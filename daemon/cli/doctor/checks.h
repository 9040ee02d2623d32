// Doctor's steps. The diagnoses are the daemon's own, so a client's error reads the same.
#pragma once

#include <cstdint>
#include <string>

#include "cli/connection.h"
#include "cli/doctor/checklist.h"
#include "config/config.h"

namespace tensorlease::daemon {

// Does what a client does: opens a session, leases, maps, and has the lease registered.
void CheckAsClient(Checklist& list, Connection& connection, const Config& config, bool gpu);

// Does what a daemon does when it starts, under names of its own, and leaves nothing behind.
void CheckAsDaemon(Checklist& list, const Config& config, bool gpu);

// For --gpu, in a session: leases GPU memory, opens it as a client does, and checks its bytes.
void CheckGpuLease(Checklist& list, Connection& connection);

// The steps that the two share.

// Whether the daemon has found out all that CheckUpstream reports.
bool IsSettled(const v1::UpstreamStatus& upstream);
void CheckUpstream(Checklist& list, const v1::UpstreamStatus& upstream);
// Whether others can learn the names of the regions from Triton. `tls` says how to trust it.
void CheckRegionList(Checklist& list, const v1::UpstreamStatus& upstream, const TlsConfig& tls);
// `unused` is what the limit on host memory still allows.
void CheckFreeShm(Checklist& list, uint64_t unused);
// For when --gpu was not given. `problem` is why there are no GPU leases, if that is known.
void MentionGpu(Checklist& list, const std::string& problem);

}  // namespace tensorlease::daemon
