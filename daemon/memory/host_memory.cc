#include "memory/host_memory.h"

#include <fcntl.h>
#include <sys/acl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <set>

#include "base/fd.h"
#include "base/text.h"
#include "broker/quota/shm_advice.h"
#include "memory/file_transfer.h"
#include "memory/host_limit.h"

namespace tensorlease::daemon {
namespace {

class HostBacking final : public Backing {
 public:
  HostBacking(Fd file, RegionAddress address, std::shared_ptr<std::atomic<uint64_t>> held_bytes)
      : file_(std::move(file)), address_(std::move(address)), held_bytes_(std::move(held_bytes)) {
    *held_bytes_ += address_.byte_size;
    address_.inode = InodeOf(file_.Get());
  }
  ~HostBacking() override {
    unlink(address_.path.c_str());
    *held_bytes_ -= address_.byte_size;
  }

  const Fd& File() const { return file_; }
  const RegionAddress& Address() const override { return address_; }

  // A deleted file still passes, because it works for as long as its client and Triton map it.
  Result<> Verify() const override {
    constexpr uint64_t kBlockBytes = 512;
    struct stat file = {};
    // A file that was truncated and grown again has its size, but not its pages.
    if (fstat(file_.Get(), &file) != 0 ||
        std::min<uint64_t>(file.st_size, file.st_blocks * kBlockBytes) < address_.byte_size) {
      return Fail(v1::REASON_LEASE_LOST,
                  "its file {} was truncated. Open it with O_RDWR or mode \"r+\", never \"w\"",
                  address_.path);
    }
    return {};
  }

  Result<> VerifyAddress() const override {
    if (!PathLeadsTo(address_.path, file_)) {
      return Fail(v1::REASON_LEASE_LOST,
                  "its file {} was deleted or replaced, so Triton cannot map it again",
                  address_.path);
    }
    return Verify();
  }

  Result<> Read(uint64_t offset, std::span<char> into) const override {
    return Transfer(pread, file_, offset, into);
  }

  Result<> Write(uint64_t offset, std::span<const char> from) override {
    return Transfer(pwrite, file_, offset, from);
  }

  // The kernel grants a write lease only on a file that no one else has open.
  bool IsOpenElsewhere() const override {
    // An open during the lease would send SIGIO and kill the daemon. SIGURG is ignored by default.
    fcntl(file_.Get(), F_SETSIG, SIGURG);
    if (fcntl(file_.Get(), F_SETLEASE, F_WRLCK) != 0) {
      return errno == EAGAIN;
    }
    fcntl(file_.Get(), F_SETLEASE, F_UNLCK);
    return false;
  }

  std::function<void()> DropPages() override {
    const size_t size = address_.byte_size;
    fallocate(file_.Get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, static_cast<off_t>(size));
    // Keep a mapping, which reaches the file after it is unlinked and uses no descriptor. We never
    // touch it.
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file_.Get(), 0);
    if (start == MAP_FAILED) {
      return {};
    }
    const std::shared_ptr<void> mapping(start, [size](void* mapped) { munmap(mapped, size); });
    return [mapping, size] { madvise(mapping.get(), size, MADV_REMOVE); };
  }

 private:
  Fd file_;
  RegionAddress address_;
  std::shared_ptr<std::atomic<uint64_t>> held_bytes_;
};

RegionAddress AddressOf(const std::string& name, uint64_t byte_size) {
  return {
      .byte_size = byte_size, .path = fmt::format("{}/{}", kShmDirectory, name), .key = "/" + name};
}

Failure CannotLease(uint64_t byte_size, int error) {
  const std::string size = FormatBytes(byte_size);
  switch (error) {
    case ENOSPC:
      return Fail(v1::REASON_OUT_OF_MEMORY, "cannot lease {}: {} has {} free. To enlarge it, {}",
                  size, kShmDirectory, FormatBytes(FreeShmBytes().value_or(0)), kHowToEnlargeShm);
    case ENOMEM:
    case EDQUOT:
    case EFBIG:
      return Fail(v1::REASON_OUT_OF_MEMORY, "cannot lease {}: {}", size, ErrnoText(error));
    case EMFILE:
    case ENFILE:
      return Fail(v1::REASON_LIMIT_EXCEEDED,
                  "cannot lease {}: the daemon has no file descriptors left. Release leases, or "
                  "raise its limit on open files",
                  size);
    default:
      RETURN_IF_ERROR(CheckShmIsWritable());
      return Fail(v1::REASON_INTERNAL, "cannot lease {} in {}: {}", size, kShmDirectory,
                  ErrnoText(error));
  }
}

Result<> GrantAccess(const Fd& file, std::set<uint32_t> uids) {
  // Root and our own user need no ACL entry, so the commonest set-ups work without ACL support.
  uids.erase(0);
  uids.erase(geteuid());
  if (uids.empty()) {
    return {};
  }
  std::string entries = "user::rw-,group::---,other::---,mask::rw-";
  for (const uint32_t uid : uids) {
    entries += fmt::format(",user:{}:rw-", uid);
  }
  const std::unique_ptr<std::remove_pointer_t<acl_t>, int (*)(void*)> acl(
      acl_from_text(entries.c_str()), acl_free);
  if (acl == nullptr || acl_set_fd(file.Get(), acl.get()) != 0) {
    return Fail(v1::REASON_INTERNAL,
                "cannot open a file in {} to uid {}: {}. It needs POSIX ACLs, unless daemon, "
                "clients and Triton run as one user",
                kShmDirectory, *uids.begin(), ErrnoText(errno));
  }
  return {};
}

// Unlike ftruncate, this takes the pages now, so that touching them later cannot fault.
Result<> ReservePages(const Fd& file, uint64_t byte_size) {
  while (fallocate(file.Get(), 0, 0, static_cast<off_t>(byte_size)) != 0) {
    if (errno != EINTR) {
      return CannotLease(byte_size, errno);
    }
  }
  return {};
}

}  // namespace

Result<> CheckShmIsWritable() {
  if (faccessat(AT_FDCWD, kShmDirectory, W_OK | X_OK, AT_EACCESS) == 0) {
    return {};
  }
  switch (errno) {
    case EROFS:
      return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                  "{0} is read-only for the daemon. Mount it writable: `mount -o remount,rw {0}`, "
                  "or without `ro` or `readOnly` in a container",
                  kShmDirectory);
    case ENOENT:
      return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                  "the daemon has no {}. Mount a tmpfs there. In Docker, do not use --ipc=none",
                  kShmDirectory);
    case EACCES:
      return Fail(
          v1::REASON_MEMORY_UNAVAILABLE,
          "the daemon's user may not write to {0}. Give it its usual mode: `chmod 1777 {0}`",
          kShmDirectory);
    default:
      // Some sandboxes forbid this check but allow the write, so do not fail.
      return {};
  }
}

std::optional<uint64_t> FreeShmBytes() {
  struct statvfs shm = {};
  // A tmpfs that has no size limit reports no blocks at all.
  if (statvfs(kShmDirectory, &shm) != 0 || shm.f_blocks == 0) {
    return std::nullopt;
  }
  return shm.f_bavail * shm.f_frsize;
}

HostMemory::HostMemory(std::optional<uint32_t> upstream_uid)
    : upstream_uid_(upstream_uid),
      held_bytes_(std::make_shared<std::atomic<uint64_t>>()),
      cgroup_room_(CgroupRoom()) {}

// The kernel would not refuse pages beyond the cgroup's limit, but kill the daemon for them.
Result<> HostMemory::CheckCgroup(uint64_t byte_size) {
  // The limit can change. Beside reserving this much, reading it anew costs nothing.
  constexpr uint64_t kLargeBytes = uint64_t{8} << 20;
  if (byte_size >= kLargeBytes || *held_bytes_ > cgroup_room_) {
    cgroup_room_ = CgroupRoom();
  }
  if (*held_bytes_ > cgroup_room_) {
    return Fail(v1::REASON_OUT_OF_MEMORY, "cannot lease {}: {}", FormatBytes(byte_size),
                ExplainCgroupRoom());
  }
  return {};
}

Result<Pool> HostMemory::Locate(const std::string& /*device*/) {
  return Pool{.name = kHostPool, .granularity = static_cast<uint64_t>(sysconf(_SC_PAGESIZE))};
}

Result<std::unique_ptr<Backing>> HostMemory::Allocate(const Allocation& allocation) {
  // Trying anyway would fill /dev/shm for a moment, and Triton needs room there too.
  // Its Python backend copies each tensor to /dev/shm, so optional memory leaves room for that.
  const uint64_t needed = allocation.byte_size * (allocation.is_optional ? 4 : 1);
  if (needed > FreeShmBytes().value_or(needed)) {
    return CannotLease(allocation.byte_size, ENOSPC);
  }
  RegionAddress address = AddressOf(allocation.name, allocation.byte_size);
  Fd file(open(address.path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) {
    return CannotLease(allocation.byte_size, errno);
  }
  file = UnlessInReserve(std::move(file), DescriptorUse::kLease);
  if (!file) {
    unlink(address.path.c_str());
    return CannotLease(allocation.byte_size, EMFILE);
  }
  auto backing = std::make_unique<HostBacking>(std::move(file), std::move(address), held_bytes_);
  RETURN_IF_ERROR(GrantAccess(backing->File(), {allocation.uid, upstream_uid_.value_or(0)}));
  RETURN_IF_ERROR(CheckCgroup(allocation.byte_size));
  TakeHugePages(backing->File(), allocation.byte_size);
  RETURN_IF_ERROR(ReservePages(backing->File(), allocation.byte_size));
  return backing;
}

Result<std::unique_ptr<Backing>> HostMemory::Adopt(const Allocation& allocation, uint64_t inode) {
  RegionAddress address = AddressOf(allocation.name, allocation.byte_size);
  // Let an adopted lease use some reserved descriptors, since it was already granted.
  Fd file =
      UnlessInReserve(Fd(open(address.path.c_str(), O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)),
                      DescriptorUse::kSession);
  if (!file && errno == ENOENT) {
    return Fail(v1::REASON_LEASE_LOST, "its file {} was deleted, and the daemon has restarted",
                address.path);
  }
  if (!file) {
    const std::string cause = ErrnoText(errno);
    unlink(address.path.c_str());
    return Fail(v1::REASON_LEASE_LOST, "its file {} cannot be opened: {}", address.path, cause);
  }

  auto backing = std::make_unique<HostBacking>(std::move(file), std::move(address), held_bytes_);
  // On failure the backing removes the file.
  if (backing->Address().inode != inode) {
    return Fail(v1::REASON_LEASE_LOST, "its file {} was replaced", backing->Address().path);
  }
  RETURN_IF_ERROR(backing->Verify());
  // The upstream's user may have been changed.
  RETURN_IF_ERROR(GrantAccess(backing->File(), {allocation.uid, upstream_uid_.value_or(0)}));
  return backing;
}

}  // namespace tensorlease::daemon
