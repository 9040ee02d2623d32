// Memory that a client owns and registers itself. Each file or CUDA allocation is one
// "borrowed" region of the session, which is registered whole and at offset 0 like any other. The
// client's names for ranges of it are aliases. They are private to the session, and the region
// lives until its last alias is removed.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "broker/client_memory/same_file_regions.h"
#include "broker/lease/lease_allocator.h"

namespace tensorlease::daemon {

// Null if the session has no such name, or its memory is lost.
const saved::Alias* FindAlias(const Session& session, const std::string& name);
// Why the memory with that name is lost; empty if it is not, or if there is no such name.
std::string WhyAliasIsLost(const Session& session, const std::string& name);

class ClientRegions {
 public:
  ClientRegions(BrokerContext& context, LeaseAllocator& allocator, const KeptRegistrations& kept)
      : context_(context), allocator_(allocator), kept_(kept) {}

  // Fails with SLICE_BUSY if the name is taken, with SLICE_OUT_OF_RANGE if the range is not within
  // the memory, and as a FileOpener or a lease does.
  void Borrow(const std::shared_ptr<Session>& owner, saved::Alias alias, Done<> done);

  // Removes one alias, or all of this kind if `name` is unset. `done` runs once the upstream has
  // unregistered the regions that have no alias left.
  void Return(Session& owner, v1::MemoryKind kind, const std::optional<std::string>& name,
              Task done);

  // Restores the last daemon's state. Adopt all leases first, and then their aliases.
  Result<> Adopt(const std::shared_ptr<Session>& owner, const saved::Lease& lease);
  void Adopt(Session* owner, const saved::Alias& alias);

  static void ReleaseNameless(Session& owner);
  void ForgetNames(Session& owner);
  // Unlinks the session's files, except those that another session uses.
  static void RemoveFiles(const Session& owner);

 private:
  Result<ClientMemory> Open(const Session& owner, const saved::Alias& alias);
  std::shared_ptr<SameFileRegions> SameFileRegionsOf(const std::string& name);
  Result<> NameNewRegion(Session& owner, saved::Alias alias, Region& region);
  Result<> AddName(Session& owner, saved::Alias alias, const Region& region);

  BrokerContext& context_;
  LeaseAllocator& allocator_;
  const KeptRegistrations& kept_;
  uint64_t spellings_ = context_.seed;
  std::map<std::string, std::weak_ptr<SameFileRegions>> by_file_;
};

}  // namespace tensorlease::daemon
