#include "memory/shm_claim.h"

#include <sys/stat.h>
#include <unistd.h>

#include <boost/crc.hpp>
#include <filesystem>

#include "base/log.h"
#include "base/region_name.h"
#include "memory/host_memory.h"

namespace tensorlease::daemon {
namespace {

namespace fs = std::filesystem;

// Unlike std::hash, this is the same in every build.
uint64_t StableHash(const std::string& text) {
  constexpr uint64_t kEcmaPolynomial = 0x42f0e1eba9ea3693;
  return boost::crc<64, kEcmaPolynomial, 0, 0, false, false>(text.data(), text.size());
}

std::string LockName(const std::string& prefix) {
  return prefix + "lock";
}

}  // namespace

std::set<std::string> ListFiles(const std::string& prefix, Owners owners) {
  const auto is_ours = [](const fs::path& path) {
    struct stat file = {};
    return lstat(path.c_str(), &file) == 0 && file.st_uid == geteuid();
  };
  std::set<std::string> names;
  std::error_code error;
  for (const fs::directory_entry& file : fs::directory_iterator(kShmDirectory, error)) {
    const std::string name = file.path().filename();
    if (name.starts_with(prefix) && !name.starts_with(LockName(prefix)) &&
        (owners == Owners::kAny || is_ours(file.path()))) {
      names.insert(name);
    }
  }
  return names;
}

bool RenameFile(const std::string& old_name, const std::string& new_name) {
  std::error_code error;
  fs::rename(fs::path(kShmDirectory) / old_name, fs::path(kShmDirectory) / new_name, error);
  return !error;
}

void RemoveLeftovers(const std::set<std::string>& names) {
  size_t removed = 0;
  for (const std::string& name : names) {
    const fs::path path = fs::path(kShmDirectory) / name;
    std::error_code error;
    removed += fs::remove(path, error) ? 1 : 0;
    if (error) {
      Log(Severity::kWarning, "cannot remove {}: {}", path.string(), error.message());
    }
  }
  if (removed > 0) {
    Log(Severity::kInfo, "removed {} {} that an earlier run left in {}", removed,
        removed == 1 ? "file" : "files", kShmDirectory);
  }
}

std::string RegionPrefix(const std::string& instance, const std::string& socket) {
  if (!instance.empty()) {
    return fmt::format("{}{}.", kNameStart, instance);
  }
  std::error_code error;
  const fs::path path = fs::weakly_canonical(fs::absolute(socket, error), error);
  return fmt::format("{}{:016x}.", kNameStart, StableHash(error ? socket : path.string()));
}

Result<LockFile> ClaimPrefix(const std::string& prefix) {
  RETURN_IF_ERROR(CheckShmIsWritable());
  const fs::path path = fs::path(kShmDirectory) / LockName(prefix);
  return LockFile::Take(
      path, fmt::format("another daemon already holds {}. Daemons that share {} need different "
                        "--instance names",
                        path.string(), kShmDirectory));
}

}  // namespace tensorlease::daemon
