#include "region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "messages.h"

namespace tensorlease::internal {
namespace {

Error CannotMap(const std::string& path, int error, Whose lease) {
  if (error == ENOENT && lease == Whose::kOurs) {
    return Refusal(Reason::kMemoryUnavailable,
                   "cannot map " + Quoted(path) +
                       ": this process does not see the daemon's /dev/shm. Share it: "
                       "--ipc=container:NAME or --ipc=host in Docker, one memory-backed emptyDir "
                       "at /dev/shm in a pod");
  }
  const std::string message = "cannot map " + Quoted(path) + ": " + ErrnoText(error) + ". ";
  switch (error) {
    case ENOENT:
      return Refusal(Reason::kLeaseUnknown,
                     message +
                         "Its lease has ended, or this process has another /dev/shm than "
                         "the daemon's.");
    case EACCES:
      return Refusal(Reason::kPermissionDenied, message + "Only the user who leased it can.");
    default:
      return Refusal(Reason::kMemoryUnavailable,
                     message + "Check this process's limits on open files and on memory.");
  }
}

// The daemon gives a large lease huge pages, which count as such only on their own boundaries.
void* MapAligned(int file, std::size_t byte_size) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20U;
  void* hint = nullptr;
  if (std::size_t room = byte_size + kHugePage; byte_size >= kHugePage) {
    void* const free = mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (free != MAP_FAILED) {
      munmap(free, room);
      hint = free;
      std::align(kHugePage, byte_size, hint, room);
    }
  }
  // If another thread has taken that place meanwhile, the kernel picks another.
  return mmap(hint, byte_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

}  // namespace

void Region::AwaitCallersWork() {
  try {
    if (exposed.exchange(false)) {
      gpu->AwaitAllStreams();
    }
  } catch (const Error&) {
    return;  // The context is broken or gone, so its work is over all the same.
  }
}

void Region::Zero() {
  AwaitCallersWork();
  private_copy.Drop();
  if (gpu != nullptr) {
    gpu->Zero(memory.get(), dirty_size);
  } else {
    std::memset(memory.get(), 0, dirty_size);
  }
  dirty_size = asked_size;
}

std::shared_ptr<std::byte> MapFile(const std::string& path, std::size_t byte_size, Whose lease) {
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW);
  if (file < 0) {
    throw CannotMap(path, errno, lease);
  }
  struct stat status{};
  const bool long_enough =
      fstat(file, &status) == 0 && std::cmp_greater_equal(status.st_size, byte_size);
  void* address = MAP_FAILED;
  if (long_enough) {
    address = MapAligned(file, byte_size);
  }
  const int error = errno;
  close(file);

  if (!long_enough) {
    throw Refusal(Reason::kLeaseLost, "cannot map " + std::to_string(byte_size) + " bytes of " +
                                          Quoted(path) + ": it has only " +
                                          std::to_string(status.st_size));
  }
  if (address == MAP_FAILED) {
    throw CannotMap(path, error, lease);
  }
  if (lease == Whose::kOurs) {
    // Quicker than a fault for each page. It is refused before Linux 5.14.
    constexpr int kPopulateWrite = 23;
    madvise(address, byte_size, kPopulateWrite);
  }
  return {static_cast<std::byte*>(address),
          [byte_size](std::byte* mapped) { munmap(mapped, byte_size); }};
}

}  // namespace tensorlease::internal
