#include "memory/host_memory.h"

#include <fcntl.h>
#include <sys/acl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <set>

#include "base/fd.h"
#include "base/text.h"
#include "memory/file_backing.h"

namespace tensorlease::daemon {
namespace {

// The size of all regions that this process has made or adopted.
std::atomic<uint64_t> held_bytes = 0;

class OwnFile final : public FileBacking {
 public:
  OwnFile(Fd file, RegionAddress address) : FileBacking(std::move(file), std::move(address)) {
    held_bytes += address_.byte_size;
  }
  ~OwnFile() override {
    unlink(address_.path.c_str());
    held_bytes -= address_.byte_size;
  }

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

// 0 if the kernel has none.
uint64_t ReadHugePageBytes() {
  uint64_t bytes = 0;
  std::ifstream("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") >> bytes;
  return bytes;
}

// The kernel collapses only what has at least one page already.
bool Seed(const Fd& file, uint64_t byte_size, uint64_t page_bytes) {
  for (uint64_t offset = 0; offset < byte_size; offset += page_bytes) {
    if (pwrite(file.Get(), "", 1, static_cast<off_t>(offset)) != 1) {
      return false;
    }
  }
  return true;
}

// Fills as much of a new, empty file in /dev/shm with zeroed huge pages as the kernel will. They
// are several times quicker to get, to map and to free than small ones. Whatever is left stays a
// hole. Blocks.
void TakeHugePages(const Fd& file, uint64_t byte_size) {
  // MADV_COLLAPSE, of Linux 6.1. Unlike a fault, it needs no option on the mount.
  constexpr int kCollapse = 25;
  static const uint64_t page_bytes = ReadHugePageBytes();
  if (page_bytes == 0 || byte_size < page_bytes ||
      ftruncate(file.Get(), static_cast<off_t>(byte_size)) != 0) {
    return;
  }
  const uint64_t whole_pages = byte_size - (byte_size % page_bytes);
  const size_t room_bytes = whole_pages + page_bytes;
  void* const room = mmap(nullptr, room_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) {
    return;
  }
  // The mapping is never touched. Like the file's start, it must lie on a huge page's boundary.
  void* aligned = room;
  size_t left = room_bytes;
  std::align(page_bytes, whole_pages, aligned, left);
  if (Seed(file, whole_pages, page_bytes) &&
      mmap(aligned, whole_pages, PROT_READ, MAP_SHARED | MAP_FIXED, file.Get(), 0) != MAP_FAILED) {
    // Collapsing maps the pages, so they count as the daemon's memory until it lets go of them.
    const uint64_t step = 16 * page_bytes;
    for (uint64_t offset = 0; offset < whole_pages; offset += step) {
      char* const part = static_cast<char*>(aligned) + offset;
      madvise(part, std::min(step, whole_pages - offset), kCollapse);
      madvise(part, std::min(step, whole_pages - offset), MADV_DONTNEED);
    }
  }
  munmap(room, room_bytes);
}

class HostMemory final : public Memory {
 public:
  explicit HostMemory(uint32_t upstream_uid) : upstream_uid_(upstream_uid) {}

  Result<Pool> Locate(const std::string& /*device*/) override {
    return Pool{.name = kHostPool, .granularity = static_cast<uint64_t>(sysconf(_SC_PAGESIZE))};
  }

  Result<std::unique_ptr<Backing>> Allocate(const Allocation& allocation) override {
    const uint64_t size = allocation.byte_size;
    // Trying anyway would fill /dev/shm for a moment, and Triton needs room there too. Its Python
    // backend copies each tensor to /dev/shm, so optional memory leaves room for that.
    const uint64_t needed = size * (allocation.is_optional ? 4 : 1);
    if (needed > FreeShmBytes().value_or(needed)) {
      return CannotLease(size, ENOSPC);
    }
    RegionAddress address = AddressOf(allocation.name, size);
    Fd file(open(address.path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (!file) {
      return CannotLease(size, errno);
    }
    // On failure the backing removes the file.
    auto backing = std::make_unique<OwnFile>(std::move(file), std::move(address));
    if (IsInReserve(backing->File().Get(), DescriptorUse::kLease)) {
      return CannotLease(size, EMFILE);
    }
    RETURN_IF_ERROR(GrantAccess(backing->File(), {allocation.uid, upstream_uid_}));
    RETURN_IF_ERROR(CheckCgroup(held_bytes, size));
    TakeHugePages(backing->File(), size);
    // Unlike ftruncate, this takes the pages now, so that touching them later cannot fault.
    if (TEMP_FAILURE_RETRY(fallocate(backing->File().Get(), 0, 0, static_cast<off_t>(size))) != 0) {
      return CannotLease(size, errno);
    }
    return backing;
  }

  Result<std::unique_ptr<Backing>> Adopt(const Allocation& allocation, uint64_t inode) override {
    const RegionAddress address = AddressOf(allocation.name, allocation.byte_size);
    Fd file(open(address.path.c_str(), O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    // Let an adopted lease use some reserved descriptors, since it was already granted.
    file = UnlessInReserve(std::move(file), DescriptorUse::kSession);
    const int error = file ? 0 : errno;
    if (error == ENOENT) {
      return Fail(v1::REASON_LEASE_LOST, "its file {} was deleted, and the daemon has restarted",
                  address.path);
    }
    // On failure the backing removes the file, even one that could not be opened.
    auto backing = std::make_unique<OwnFile>(std::move(file), address);
    if (error != 0) {
      return Fail(v1::REASON_LEASE_LOST, "its file {} cannot be opened: {}", address.path,
                  ErrnoText(error));
    }
    if (backing->Address().inode != inode) {
      return Fail(v1::REASON_LEASE_LOST, "its file {} was replaced", address.path);
    }
    RETURN_IF_ERROR(backing->Verify());
    // The upstream's user may have been changed.
    RETURN_IF_ERROR(GrantAccess(backing->File(), {allocation.uid, upstream_uid_}));
    return backing;
  }

 private:
  uint32_t upstream_uid_;
};

}  // namespace

std::unique_ptr<Memory> MakeHostMemory(std::optional<uint32_t> upstream_uid) {
  return std::make_unique<HostMemory>(upstream_uid.value_or(0));
}

}  // namespace tensorlease::daemon
