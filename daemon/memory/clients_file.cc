#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/fd.h"
#include "base/region_name.h"
#include "base/text.h"
#include "memory/file_transfer.h"
#include "memory/host_memory.h"

namespace tensorlease::daemon {
namespace {

class ClientsFile final : public Backing {
 public:
  // The descriptor gives no access. It only keeps the inode's number from being reused.
  ClientsFile(Fd file, RegionAddress address)
      : file_(std::move(file)), address_(std::move(address)) {}

  const RegionAddress& Address() const override { return address_; }

  // An unlinked file still passes, because Triton's mapping stays valid.
  Result<> Verify() const override {
    struct stat file = {};
    if (fstat(file_.Get(), &file) != 0 || std::cmp_less(file.st_size, address_.byte_size)) {
      return Fail(v1::REASON_LEASE_LOST, "its file {} was truncated", Quoted(address_.path));
    }
    return {};
  }

  Result<> VerifyAddress() const override {
    if (!PathLeadsTo(address_.path, file_)) {
      return Fail(v1::REASON_LEASE_LOST,
                  "its file {} was deleted or replaced, so Triton cannot map it again",
                  Quoted(address_.path));
    }
    return Verify();
  }

  Result<> Read(uint64_t offset, std::span<char> into) const override {
    return Reopen(O_RDONLY).and_then(
        [&](const Fd& file) { return Transfer(pread, file, offset, into); });
  }

  Result<> Write(uint64_t offset, std::span<const char> from) override {
    return Reopen(O_WRONLY).and_then(
        [&](const Fd& file) { return Transfer(pwrite, file, offset, from); });
  }

  Result<> RemoveFile() override {
    if (PathLeadsTo(address_.path, file_) && unlink(address_.path.c_str()) != 0 &&
        errno != ENOENT) {
      return Fail(v1::REASON_PERMISSION_DENIED,
                  "cannot unlink {}: {}. For another user's file, the daemon needs CAP_FOWNER",
                  Quoted(address_.path), ErrnoText(errno));
    }
    return {};
  }

 private:
  // Opens the file through its descriptor, since the path may name another file by now.
  Result<Fd> Reopen(int mode) const {
    Fd file(open(fmt::format("/proc/self/fd/{}", file_.Get()).c_str(), mode | O_CLOEXEC));
    if (!file) {
      const std::string cause = ErrnoText(errno);
      return Fail(v1::REASON_PERMISSION_DENIED,
                  "Triton cannot map {}, and the daemon cannot open it to copy: {}. Give uid {} "
                  "read and write access to it",
                  Quoted(address_.path), cause, geteuid());
    }
    return file;
  }

  Fd file_;
  RegionAddress address_;
};

Failure NotYours(const std::string& name, const char* why) {
  return Fail(v1::REASON_PERMISSION_DENIED, "the key {} cannot be registered: {}", Quoted(name),
              why);
}

Result<> CheckOwner(const std::string& name, const struct stat& file, uint32_t uid) {
  if (!S_ISREG(file.st_mode)) {
    return NotYours(name, "it is not a regular file");
  }
  if (file.st_uid != uid) {
    return NotYours(name, "another user owns that file");
  }
  if (file.st_nlink > 1) {
    return NotYours(name, "its file has other names, and so may be someone else's region");
  }
  return {};
}

}  // namespace

Result<std::unique_ptr<Backing>> OpenClientsFile(const std::string& key, uint32_t uid) {
  const std::string name = key.substr(std::min(key.find_first_not_of('/'), key.size()));
  if (name.starts_with(kNameStart)) {
    return NotYours(name, "such names are the daemon's own");
  }
  if (name.starts_with("triton_python_backend_shm_region_")) {
    return NotYours(name, "such names are those of Triton's Python backend");
  }
  if (name.empty() || name.find('/') != std::string::npos) {
    return Fail(v1::REASON_LEASE_UNKNOWN, "{} does not name a file in {}", Quoted(name),
                kShmDirectory);
  }

  const std::string path = fmt::format("{}/{}", kShmDirectory, name);
  Fd file = UnlessInReserve(Fd(open(path.c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC)),
                            DescriptorUse::kLease);
  struct stat facts = {};
  if (!file || fstat(file.Get(), &facts) != 0) {
    const int error = errno;
    if (error == EMFILE || error == ENFILE) {
      return Fail(v1::REASON_LIMIT_EXCEEDED,
                  "cannot open {}: the daemon has no file descriptors left. Unregister regions, or "
                  "raise its limit on open files",
                  Quoted(path));
    }
    return Fail(v1::REASON_LEASE_UNKNOWN, "cannot open {}: {}", Quoted(path), ErrnoText(error));
  }
  RETURN_IF_ERROR(CheckOwner(name, facts, uid));
  return std::make_unique<ClientsFile>(
      std::move(file), RegionAddress{.byte_size = static_cast<uint64_t>(facts.st_size),
                                     .path = path,
                                     .key = key,
                                     .inode = facts.st_ino});
}

}  // namespace tensorlease::daemon
