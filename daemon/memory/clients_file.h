#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "broker/memory.h"

namespace tensorlease::daemon {

// The FileOpener for /dev/shm. The daemon needs no right to the file, unless it has to copy.
Result<std::unique_ptr<Backing>> OpenClientsFile(const std::string& key, uint32_t uid);

}  // namespace tensorlease::daemon
