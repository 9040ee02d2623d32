// Memory that a client owns and registers itself. Each file or CUDA allocation is one
// "borrowed" region of the session, which is registered whole and at offset 0 like any other. The
// client's names for ranges of it are aliases. They are private to the session, and the region
// lives until its last alias is removed.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "broker/lease/regions.h"

namespace tensorlease::daemon {

// Null if the session has no such name, or its memory is lost.
const saved::Alias* FindAlias(const Session& session, const std::string& name);
// Why the memory with that name is lost; empty if it is not, or if there is no such name.
std::string WhyAliasIsLost(const Session& session, const std::string& name);

// Fails with SLICE_BUSY if the name is taken, with SLICE_OUT_OF_RANGE if the range is not within
// the memory, and as a FileOpener or a lease does.
void BorrowMemory(Regions& regions, const std::shared_ptr<Session>& owner,
                  const saved::Alias& alias, Done<> done);

// Removes one alias, or all of this kind if `name` is unset. `done` runs once the upstream has
// unregistered the regions that have no alias left.
void ReturnMemory(Journal& journal, Session& owner, v1::MemoryKind kind,
                  const std::optional<std::string>& name, Task done);

}  // namespace tensorlease::daemon
