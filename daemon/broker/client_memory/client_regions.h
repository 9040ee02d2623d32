// Memory that a client owns and lends to the upstream through the daemon, as Triton's own API has
// it. Each file, or CUDA allocation, is one borrowed region of the session, registered whole and at
// offset 0 like any other. The names that the client gives to ranges of it are aliases: they never
// leave the session, and the region lives for as long as one of them does.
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
  struct Parts {
    Scheduler& scheduler;
    LeaseAllocator& allocator;
    Journal& journal;
    const KeptRegistrations& kept;
    FileOpener open_file;
    uint64_t seed = 0;
  };

  explicit ClientRegions(Parts parts);

  // Fails with SLICE_BUSY if the name is taken, with SLICE_OUT_OF_RANGE if the range is not within
  // the memory, and as a FileOpener or a lease does.
  void Borrow(const std::shared_ptr<Session>& owner, saved::Alias alias, Done<> done);

  // Forgets one name, or with none every name of the kind. `done` runs once the upstream has let go
  // of the regions that no name is left for.
  void Return(Session& owner, v1::MemoryKind kind, const std::optional<std::string>& name,
              Task done);

  // Both take over from the last daemon: first the leases, and then their names.
  Result<> Adopt(const std::shared_ptr<Session>& owner, const saved::Lease& lease);
  void Adopt(Session* owner, const saved::Alias& alias);

  static void ReleaseNameless(Session& owner);
  void ForgetNames(Session& owner);
  // Unlinks the session's files, but for those that another session uses.
  static void RemoveFiles(const Session& owner);

 private:
  Result<ClientMemory> Open(const Session& owner, const saved::Alias& alias);
  std::shared_ptr<SameFileRegions> SameFileRegionsOf(const std::string& name);
  Result<> NameNewRegion(Session& owner, saved::Alias alias, Region& region);
  Result<> AddName(Session& owner, saved::Alias alias, const Region& region);

  Scheduler& scheduler_;
  LeaseAllocator& allocator_;
  Journal& journal_;
  const KeptRegistrations& kept_;
  FileOpener open_file_;
  uint64_t spellings_;
  std::map<std::string, std::weak_ptr<SameFileRegions>> by_file_;
};

}  // namespace tensorlease::daemon
