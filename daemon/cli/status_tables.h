// The tables of the status screen. Each is empty if it has no rows.
#pragma once

#include <string>

#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::daemon {

std::string MemoryTable(const v1::GetStatusResponse& status);

// Without `all_rows`, these keep the rows that matter most, and say how many they left out.
std::string ModelTable(const v1::GetStatusResponse& status, bool all_rows);
std::string SessionTable(const v1::GetStatusResponse& status, bool all_rows);
std::string LeaseTable(const v1::GetStatusResponse& status, bool all_rows);
std::string EventTable(const v1::GetStatusResponse& status, bool all_rows);

}  // namespace tensorlease::daemon
