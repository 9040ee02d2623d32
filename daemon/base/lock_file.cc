#include "base/lock_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <set>

#include "base/random.h"

namespace tensorlease::daemon {
namespace {

enum class Holder : uint8_t { kNoOne, kOurUser, kAnotherUser, kUnknown };

// Removes the file if no one holds it.
Holder FindHolder(const std::string& path) {
  // Without these flags, another user could make the open block, as with a pipe.
  const Fd file(open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  struct stat facts = {};
  if (!file || fstat(file.Get(), &facts) != 0) {
    return errno == ENOENT ? Holder::kNoOne : Holder::kUnknown;
  }
  if (flock(file.Get(), LOCK_EX | LOCK_NB) == 0) {
    const bool gone = !PathLeadsTo(path, file) || unlink(path.c_str()) == 0;
    return gone ? Holder::kNoOne : Holder::kUnknown;
  }
  // A client can link its lease here and lock it. We own that file too, so also check its mode.
  const bool is_private = facts.st_uid == geteuid() && (facts.st_mode & (S_IRWXG | S_IRWXO)) == 0;
  return is_private ? Holder::kOurUser : Holder::kAnotherUser;
}

std::filesystem::path FolderOf(const std::string& path) {
  const std::filesystem::path folder = std::filesystem::path(path).parent_path();
  return folder.empty() ? "." : folder;
}

bool IsInSharedFolder(const std::string& path) {
  struct stat folder = {};
  return stat(FolderOf(path).c_str(), &folder) == 0 && (folder.st_mode & S_IWOTH) != 0;
}

std::string WithRandomSuffix(const std::string& path) {
  return fmt::format("{}.{:016x}", path, RandomNumber());
}

// Finds who holds the lock files for `path`, with or without a suffix, other than `own`.
std::set<Holder> FindOtherHolders(const std::string& path, const std::string& own) {
  const std::string plain = std::filesystem::path(path).filename();
  const size_t suffixed_size = WithRandomSuffix(plain).size();
  std::set<Holder> holders;
  std::error_code error;
  for (const auto& file : std::filesystem::directory_iterator(FolderOf(path), error)) {
    const std::string name = file.path().filename();
    const bool is_lock =
        name == plain || (name.size() == suffixed_size && name.starts_with(plain + "."));
    if (is_lock && name != std::filesystem::path(own).filename()) {
      holders.insert(FindHolder(file.path()));
    }
  }
  return holders;
}

}  // namespace

Result<LockFile> LockFile::Take(const std::string& path, const std::string& if_held) {
  LockFile lock(path, if_held);
  RETURN_IF_ERROR(lock.Acquire());
  return lock;
}

LockFile::~LockFile() {
  Remove();
}

Result<> LockFile::Restore() {
  return PathLeadsTo(file_path_, file_) ? Result<>() : Acquire();
}

Result<> LockFile::Acquire() {
  const bool shared = IsInSharedFolder(path_);
  const Holder holder = FindHolder(path_);
  Failure held(MakeError(v1::REASON_INTERNAL, if_held_));
  if (holder == Holder::kOurUser || (holder == Holder::kAnotherUser && !shared)) {
    return held;
  }
  if (!Create(path_) && !(shared && Create(WithRandomSuffix(path_)))) {
    const int error = errno;
    if (error == EEXIST && holder == Holder::kNoOne) {
      return held;
    }
    return Fail(v1::REASON_INTERNAL, "cannot open the lock file {}: {}", path_,
                ErrnoText(error == EEXIST ? EACCES : error));
  }
  if (shared && FindOtherHolders(path_, file_path_).contains(Holder::kOurUser)) {
    Remove();
    return held;
  }
  return {};
}

bool LockFile::Create(const std::string& path) {
  while (true) {
    Fd file(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (!file) {
      return false;
    }
    const bool locked = flock(file.Get(), LOCK_EX | LOCK_NB) == 0;
    if (!locked && errno != EWOULDBLOCK) {
      return false;
    }
    // Another process may have removed the file as stale between our open and our lock.
    if (locked && PathLeadsTo(path, file)) {
      file_path_ = path;
      file_ = std::move(file);
      return true;
    }
  }
}

void LockFile::Remove() {
  if (PathLeadsTo(file_path_, file_)) {
    unlink(file_path_.c_str());
  }
  file_ = {};
}

bool LockFile::MayBeHeldByAnotherUser() const {
  const std::set<Holder> holders = FindOtherHolders(path_, file_path_);
  return holders.contains(Holder::kAnotherUser) || holders.contains(Holder::kUnknown);
}

}  // namespace tensorlease::daemon
