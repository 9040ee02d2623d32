#include "broker/client_memory/client_regions.h"

#include <algorithm>
#include <functional>
#include <set>

#include "base/text.h"
#include "broker/api_limits.h"

namespace tensorlease::daemon {
namespace {

// The daemon only passes the handle on, and so needs no driver.
class BorrowedGpuMemory final : public Backing {
 public:
  explicit BorrowedGpuMemory(RegionAddress address) : address_(std::move(address)) {}

  const RegionAddress& Address() const override { return address_; }
  Result<> Verify() const override { return {}; }
  Result<> Read(uint64_t /*offset*/, std::span<char> /*into*/) const override {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                "Triton cannot share memory, and the daemon does not copy GPU memory that a client "
                "owns: use system shared memory, or a GPU lease");
  }
  Result<> Write(uint64_t offset, std::span<const char> /*from*/) override {
    return Read(offset, {});
  }

 private:
  RegionAddress address_;
};

Result<std::unique_ptr<Backing>> OpenGpuMemory(const Regions& regions, const Session& owner,
                                               const saved::Alias& alias) {
  // Triton would read a handle's 64 bytes however few there are.
  constexpr size_t kHandleBytes = 64;
  constexpr int kMostDevices = 256;
  if (alias.key().size() != kHandleBytes || alias.device() < 0 || alias.device() >= kMostDevices) {
    return Fail(v1::REASON_INVALID_REQUEST,
                "a CUDA region needs a handle of {} bytes and a device below {}, not {} bytes and "
                "device {}",
                kHandleBytes, kMostDevices, alias.key().size(), alias.device());
  }
  const auto forbids = [&](const Region& region) {
    return region.Bytes() != nullptr && region.Address().ipc_handle == alias.key() &&
           (!region.IsBorrowed() || region.Owner().caller.uid != owner.caller.uid);
  };
  if (regions.Find(forbids) != nullptr) {
    return Fail(v1::REASON_PERMISSION_DENIED,
                "the CUDA handle cannot be registered: its memory is a lease, or another user's");
  }
  return std::make_unique<BorrowedGpuMemory>(
      RegionAddress{.kind = v1::MEMORY_KIND_CUDA,
                    .byte_size = alias.byte_size(),
                    .ipc_handle = alias.key(),
                    .upstream_ordinal = static_cast<int>(alias.device())});
}

uint64_t EndOf(const saved::Alias& alias) {
  return Add(alias.offset(), alias.byte_size());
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
    if (!region->IsInService() || !region->IsBorrowed() || region.get() == other_than) {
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

Result<std::unique_ptr<Backing>> OpenLentFile(Regions& regions, const Session& owner,
                                              const std::string& given_key) {
  RETURN_IF_ERROR(CheckName("the key", given_key));
  // Before 2.69, Triton maps the wrong file if a key is already registered. It compares keys as
  // text, and shm_open ignores leading slashes, so give each region a different number of slashes.
  constexpr uint64_t kSpellings = 512;
  std::string key =
      std::string(2 + (++regions.spellings % kSpellings), '/') + WithoutSlashes(given_key);
  const auto has_key = [&key](const Region& region) {
    return region.Bytes() != nullptr && region.Address().key == key;
  };
  while (regions.Find(has_key) != nullptr || !regions.kept.FindByKey(key).empty()) {
    key.insert(0, "/");
  }
  return regions.context.open_clients_file(key, owner.caller.uid);
}

Result<std::unique_ptr<Backing>> OpenLentMemory(Regions& regions, const Session& owner,
                                                const saved::Alias& alias) {
  RETURN_IF_ERROR(CheckName("the region's name", alias.name()));
  RETURN_IF_ERROR(CheckNameIsFree(owner, alias.name()));
  ASSIGN_OR_RETURN(memory, alias.kind() == v1::MEMORY_KIND_CUDA
                               ? OpenGpuMemory(regions, owner, alias)
                               : OpenLentFile(regions, owner, alias.key()));
  const uint64_t size = memory->Address().byte_size;
  if (alias.byte_size() == 0 || EndOf(alias) > size) {
    Failure refusal = Fail(v1::REASON_SLICE_OUT_OF_RANGE,
                           "a range of {} bytes at offset {} is empty, or does not fit in {} bytes",
                           alias.byte_size(), alias.offset(), size);
    refusal.value().set_needed_byte_size(EndOf(alias) > size ? EndOf(alias) : 0);
    return refusal;
  }
  return std::move(memory);
}

Result<> AddName(Journal& journal, Session& owner, saved::Alias alias, const Region& region) {
  // Another call may have taken the name while the upstream was registering.
  RETURN_IF_ERROR(CheckNameIsFree(owner, alias.name()));
  alias.set_session_id(Number(owner.id));
  alias.set_lease_id(Number(region.Id()));
  saved::Item item;
  *item.mutable_alias() = alias;
  journal.Put(JournalKey(alias), item);
  saved::Alias& entry = owner.aliases[alias.name()];
  const LeaseId lost{std::exchange(entry, std::move(alias)).lease_id()};
  if (Number(lost) != 0) {
    ReleaseIfNameless(owner, {lost}, [] {});
  }
  return {};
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
      session.FindLease(alias->second.lease_id()).and_then(std::mem_fn(&Region::Verify));
  return whole ? "" : whole.error().message();
}

void BorrowMemory(Regions& regions, const std::shared_ptr<Session>& owner,
                  const saved::Alias& alias, Done<> done) {
  Result<std::unique_ptr<Backing>> memory = OpenLentMemory(regions, *owner, alias);
  if (!memory) {
    done(Forward(memory));
    return;
  }
  const RegionAddress& address = (*memory)->Address();
  if (const Region* region = FindRegion(*owner, address, EndOf(alias))) {
    done(AddName(regions.context.journal, *owner, alias, *region));
    return;
  }
  auto add_name = [&regions, owner, alias](const std::shared_ptr<Region>& region) {
    // Another call may have borrowed the same memory meanwhile.
    const Region* earlier =
        FindRegion(*owner, region->Address(), EndOf(alias), /*other_than=*/region.get());
    Result<> named =
        AddName(regions.context.journal, *owner, alias, earlier != nullptr ? *earlier : *region);
    if (!named || earlier != nullptr) {
      region->Release();
    }
    return named;
  };
  LeaseOrder order = {
      .terms = {.owner = owner, .byte_size = address.byte_size, .is_borrowed = true},
      .deadline = regions.context.scheduler.Now() + kTimeToTrim};
  if (address.kind != v1::MEMORY_KIND_HOST) {
    // The daemon knows a borrowed GPU only by the upstream's number for it.
    order.terms.pool = {.kind = address.kind, .name = fmt::format("cuda:{}", alias.device())};
  }
  auto on_borrowed = [add_name, done = std::move(done)](const auto& borrowed) mutable {
    done(borrowed.and_then(add_name));
  };
  regions.Lease(std::move(order), std::move(on_borrowed), std::move(*memory));
}

void ReturnMemory(Journal& journal, Session& owner, v1::MemoryKind kind,
                  const std::optional<std::string>& name, Task done) {
  std::set<LeaseId> leases;
  std::erase_if(owner.aliases, [&](const auto& entry) {
    const saved::Alias& alias = entry.second;
    if (alias.kind() != kind || (name && alias.name() != *name)) {
      return false;
    }
    journal.Erase(JournalKey(alias));
    leases.insert(LeaseId{alias.lease_id()});
    return true;
  });
  ReleaseIfNameless(owner, std::move(leases), std::move(done));
}

}  // namespace tensorlease::daemon
