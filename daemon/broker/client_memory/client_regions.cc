#include "broker/client_memory/client_regions.h"

#include <algorithm>
#include <set>

#include "base/log.h"
#include "base/text.h"
#include "broker/api_limits.h"
#include "broker/countdown.h"

namespace tensorlease::daemon {
namespace {

// The daemon only passes the handle on, and so needs no driver.
class BorrowedGpuMemory final : public Backing {
 public:
  explicit BorrowedGpuMemory(RegionAddress address) : address_(std::move(address)) {}

  const RegionAddress& Address() const override { return address_; }
  Result<> Verify() const override { return {}; }
  Result<> Read(uint64_t /*offset*/, std::span<char> /*into*/) const override {
    return CannotCopy();
  }
  Result<> Write(uint64_t /*offset*/, std::span<const char> /*from*/) override {
    return CannotCopy();
  }

 private:
  static Failure CannotCopy() {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                "Triton cannot share memory, and the daemon does not copy GPU memory that a client "
                "owns: use system shared memory, or a GPU lease");
  }

  RegionAddress address_;
};

Result<std::unique_ptr<Backing>> OpenGpuMemory(const saved::Alias& alias) {
  // Triton would read a handle's 64 bytes however few there are.
  constexpr size_t kHandleBytes = 64;
  constexpr int kMostDevices = 256;
  if (alias.key().size() != kHandleBytes || alias.device() < 0 || alias.device() >= kMostDevices) {
    return Fail(v1::REASON_INVALID_REQUEST,
                "a CUDA region needs a handle of {} bytes and a device below {}, not {} bytes and "
                "device {}",
                kHandleBytes, kMostDevices, alias.key().size(), alias.device());
  }
  return std::make_unique<BorrowedGpuMemory>(
      RegionAddress{.kind = v1::MEMORY_KIND_CUDA,
                    .byte_size = alias.byte_size(),
                    .ipc_handle = alias.key(),
                    .upstream_ordinal = static_cast<int>(alias.device())});
}

std::string WithoutSlashes(const std::string& key) {
  return key.substr(std::min(key.find_first_not_of('/'), key.size()));
}

std::string JournalKey(const saved::Alias& alias) {
  return fmt::format("alias {} {}", alias.session_id(), alias.name());
}

Result<> CheckNameIsFree(const Session& owner, const std::string& name) {
  if (FindAlias(owner, name) != nullptr) {
    return Fail(v1::REASON_SLICE_BUSY, "the name {} is taken", Quoted(name));
  }
  if (owner.aliases.size() >= kMaxAliases) {
    return Fail(v1::REASON_LIMIT_EXCEEDED, "a process may register at most {} names", kMaxAliases);
  }
  return {};
}

// Finds a region of the session that covers all the memory that `wanted` names.
const Region* FindRegion(const Session& owner, const RegionAddress& wanted, uint64_t bytes,
                         const Region* other_than = nullptr) {
  for (const auto& [id, region] : owner.leases) {
    if (!region->IsInService() || region->Borrowed() == nullptr || region.get() == other_than) {
      continue;
    }
    const RegionAddress& held = region->Address();
    if (held.inode == wanted.inode && held.ipc_handle == wanted.ipc_handle &&
        held.upstream_ordinal == wanted.upstream_ordinal && bytes <= held.byte_size &&
        region->Verify()) {
      return region.get();
    }
  }
  return nullptr;
}

// Releases the given leases that no longer have an alias.
void ReleaseIfNameless(Session& owner, std::set<LeaseId> leases, Task gone) {
  for (const auto& [name, alias] : owner.aliases) {
    leases.erase(LeaseId{alias.lease_id()});
  }
  const auto one_gone = Countdown(leases.size() + 1, std::move(gone));
  for (const LeaseId id : leases) {
    if (const auto region = owner.FindLease(Number(id))) {
      (*region)->WhenGone(one_gone);
      (*region)->Release();
    } else {
      owner.lost_leases.erase(id);
      one_gone();
    }
  }
  one_gone();
}

}  // namespace

const saved::Alias* FindAlias(const Session& session, const std::string& name) {
  const auto alias = session.aliases.find(name);
  if (alias == session.aliases.end()) {
    return nullptr;
  }
  const auto lease = session.leases.find(LeaseId{alias->second.lease_id()});
  return lease != session.leases.end() && lease->second->IsInService() ? &alias->second : nullptr;
}

std::string WhyAliasIsLost(const Session& session, const std::string& name) {
  const auto alias = session.aliases.find(name);
  if (alias == session.aliases.end()) {
    return {};
  }
  const Result<> whole =
      session.FindLease(alias->second.lease_id())
          .and_then([](const std::shared_ptr<Region>& region) { return region->Verify(); });
  return whole ? "" : whole.error().message();
}

std::shared_ptr<SameFileRegions> ClientRegions::SameFileRegionsOf(const std::string& name) {
  std::erase_if(by_file_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<SameFileRegions> same_file = by_file_[name].lock();
  if (same_file == nullptr) {
    same_file = std::make_shared<SameFileRegions>(context_.scheduler);
    by_file_[name] = same_file;
  }
  return same_file;
}

Result<ClientMemory> ClientRegions::Open(const Session& owner, const saved::Alias& alias) {
  ClientMemory memory;
  const auto keep = [&memory](std::unique_ptr<Backing> backing) {
    memory.backing = std::move(backing);
    return std::move(memory);
  };
  if (alias.kind() == v1::MEMORY_KIND_CUDA) {
    memory.same_file = SameFileRegionsOf("/" + alias.key());
    return OpenGpuMemory(alias).map(keep);
  }
  RETURN_IF_ERROR(CheckName("the key", alias.key()));
  const std::string file = WithoutSlashes(alias.key());
  memory.same_file = SameFileRegionsOf(file);
  // Before 2.69, Triton maps the wrong file if a key is already registered. It compares keys as
  // text, and shm_open ignores leading slashes, so give each region a different number of slashes.
  constexpr uint64_t kSpellings = 512;
  std::string key = std::string(2 + (++spellings_ % kSpellings), '/') + file;
  while (memory.same_file->AnyHasKey(key) || kept_.HasKey(key)) {
    key.insert(0, "/");
  }
  return context_.open_clients_file(key, owner.caller.uid).map(keep);
}

void ClientRegions::Borrow(const std::shared_ptr<Session>& owner, saved::Alias alias, Done<> done) {
  Result<ClientMemory> memory = CheckName("the region's name", alias.name())
                                    .and_then([&] { return CheckNameIsFree(*owner, alias.name()); })
                                    .and_then([&] { return Open(*owner, alias); });
  if (!memory) {
    done(Forward(memory));
    return;
  }
  const RegionAddress& address = memory->backing->Address();
  const uint64_t end = Add(alias.offset(), alias.byte_size());
  if (alias.byte_size() == 0 || end > address.byte_size) {
    Failure refusal = Fail(v1::REASON_SLICE_OUT_OF_RANGE,
                           "a range of {} bytes at offset {} is empty, or does not fit in {} bytes",
                           alias.byte_size(), alias.offset(), address.byte_size);
    refusal.value().set_needed_byte_size(end > address.byte_size ? end : 0);
    done(std::move(refusal));
  } else if (const Region* region = FindRegion(*owner, address, end)) {
    done(AddName(*owner, std::move(alias), *region));
  } else {
    auto on_borrowed = [this, owner, alias = std::move(alias),
                        done = std::move(done)](Result<std::shared_ptr<Region>> borrowed) mutable {
      done(borrowed ? NameNewRegion(*owner, std::move(alias), **borrowed) : Forward(borrowed));
    };
    allocator_.Borrow(owner, std::move(*memory), std::move(on_borrowed));
  }
}

Result<> ClientRegions::NameNewRegion(Session& owner, saved::Alias alias, Region& region) {
  // Another call may have borrowed the same memory meanwhile.
  const Region* earlier = FindRegion(
      owner, region.Address(), Add(alias.offset(), alias.byte_size()), /*other_than=*/&region);
  Result<> named = AddName(owner, std::move(alias), earlier != nullptr ? *earlier : region);
  if (!named || earlier != nullptr) {
    region.Release();
  }
  return named;
}

Result<> ClientRegions::AddName(Session& owner, saved::Alias alias, const Region& region) {
  // Another call may have taken the name while the upstream was registering.
  RETURN_IF_ERROR(CheckNameIsFree(owner, alias.name()));
  alias.set_session_id(Number(owner.id));
  alias.set_lease_id(Number(region.Id()));
  saved::Item item;
  *item.mutable_alias() = alias;
  context_.journal.Put(JournalKey(alias), item);
  saved::Alias& entry = owner.aliases[alias.name()];
  const LeaseId lost{std::exchange(entry, std::move(alias)).lease_id()};
  if (Number(lost) != 0) {
    ReleaseIfNameless(owner, {lost}, [] {});
  }
  return {};
}

void ClientRegions::Return(Session& owner, v1::MemoryKind kind,
                           const std::optional<std::string>& name, Task done) {
  std::set<LeaseId> leases;
  std::erase_if(owner.aliases, [&](const auto& entry) {
    const saved::Alias& alias = entry.second;
    if (alias.kind() != kind || (name && alias.name() != *name)) {
      return false;
    }
    context_.journal.Erase(JournalKey(alias));
    leases.insert(LeaseId{alias.lease_id()});
    return true;
  });
  ReleaseIfNameless(owner, std::move(leases), std::move(done));
}

Result<> ClientRegions::Adopt(const std::shared_ptr<Session>& owner, const saved::Lease& lease) {
  auto backing = context_.open_clients_file(lease.borrowed_key(), owner->caller.uid);
  if (!backing && backing.error().reason() == v1::REASON_LEASE_UNKNOWN) {
    return Fail(v1::REASON_LEASE_LOST, "its file {} was deleted, and the daemon has restarted",
                Quoted(WithoutSlashes(lease.borrowed_key())));
  }
  RETURN_IF_ERROR(backing);
  const RegionAddress& address = (*backing)->Address();
  if (address.inode != lease.inode() || address.byte_size < lease.byte_size()) {
    return Fail(v1::REASON_LEASE_LOST, "its file {} was replaced or truncated", address.path);
  }
  return allocator_.Adopt(owner, lease,
                          {.backing = std::move(*backing),
                           .same_file = SameFileRegionsOf(WithoutSlashes(lease.borrowed_key()))});
}

void ClientRegions::Adopt(Session* owner, const saved::Alias& alias) {
  const LeaseId lease{alias.lease_id()};
  // Keep the name of a lost lease, so that its next use gets an error with the cause.
  if (owner != nullptr && (owner->leases.contains(lease) || owner->lost_leases.contains(lease))) {
    owner->aliases[alias.name()] = alias;
  } else {
    context_.journal.Erase(JournalKey(alias));
  }
}

void ClientRegions::ReleaseNameless(Session& owner) {
  std::set<LeaseId> borrowed;
  for (const auto& [id, region] : owner.leases) {
    if (region->Borrowed() != nullptr) {
      borrowed.insert(id);
    }
  }
  ReleaseIfNameless(owner, std::move(borrowed), [] {});
}

void ClientRegions::ForgetNames(Session& owner) {
  for (const auto& [name, alias] : std::exchange(owner.aliases, {})) {
    context_.journal.Erase(JournalKey(alias));
  }
}

void ClientRegions::RemoveFiles(const Session& owner) {
  for (const auto& [id, region] : owner.leases) {
    const SameFileRegions* same_file = region->Borrowed();
    if (same_file == nullptr || same_file->CountOtherOwners(*region) > 0) {
      continue;
    }
    if (const Result<> removed = region->RemoveFile(); !removed) {
      Log(Severity::kWarning, "{}: {}", owner.Describe(), removed.error().message());
    }
  }
}

}  // namespace tensorlease::daemon
