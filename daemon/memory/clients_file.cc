// Files that clients make themselves, and register through Triton's API.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "base/region_name.h"
#include "base/text.h"
#include "memory/file_backing.h"
#include "memory/host_memory.h"

namespace tensorlease::daemon {
namespace {

// Its descriptor gives no access. It only keeps the inode's number from being reused.
class ClientsFile final : public FileBacking {
 public:
  using FileBacking::FileBacking;

  Result<> Verify() const override {
    struct stat file = {};
    if (fstat(file_.Get(), &file) != 0 || std::cmp_less(file.st_size, address_.byte_size)) {
      return Fail(v1::REASON_LEASE_LOST, "its file {} was truncated", Quoted(address_.path));
    }
    return {};
  }

  Result<> Read(uint64_t offset, std::span<char> into) const override {
    ASSIGN_OR_RETURN(file, Reopen(O_RDONLY));
    return Transfer(pread, file, offset, into);
  }

  Result<> Write(uint64_t offset, std::span<const char> from) override {
    ASSIGN_OR_RETURN(file, Reopen(O_WRONLY));
    return Transfer(pwrite, file, offset, from);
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
};

}  // namespace

Result<std::unique_ptr<Backing>> OpenClientsFile(const std::string& key, uint32_t uid) {
  const std::string name = WithoutSlashes(key);
  const auto refuse = [&](const char* why) {
    return Fail(v1::REASON_PERMISSION_DENIED, "the key {} cannot be registered: {}", Quoted(name),
                why);
  };
  if (name.starts_with(kNameStart)) {
    return refuse("such names are the daemon's own");
  }
  if (name.starts_with("triton_python_backend_shm_region_")) {
    return refuse("such names are those of Triton's Python backend");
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
  if (!S_ISREG(facts.st_mode)) {
    return refuse("it is not a regular file");
  }
  if (facts.st_uid != uid) {
    return refuse("another user owns that file");
  }
  if (facts.st_nlink > 1) {
    return refuse("its file has other names, and so may be someone else's region");
  }
  const auto size = static_cast<uint64_t>(facts.st_size);
  return std::make_unique<ClientsFile>(std::move(file),
                                       RegionAddress{.byte_size = size, .path = path, .key = key});
}

}  // namespace tensorlease::daemon
