#include "service/earlier_runs.h"

#include <sys/stat.h>
#include <unistd.h>

#include <boost/crc.hpp>
#include <cstdio>
#include <filesystem>

#include "base/log.h"
#include "base/text.h"
#include "memory/host_memory.h"

namespace tensorlease::daemon {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

constexpr const char* kPrefixKey = "region prefix";
constexpr const char* kRunKey = "run ";
constexpr const char* kLockName = "lock";

fs::path InShm(const std::string& name) {
  return fs::path(kShmDirectory) / name;
}

// The names in /dev/shm that have this prefix, but for those of its lock.
Names ListFiles(const std::string& prefix, bool of_any_user) {
  Names names;
  std::error_code error;
  for (const fs::path& path : fs::directory_iterator(kShmDirectory, error)) {
    const std::string name = path.filename();
    struct stat file = {};
    if (name.starts_with(prefix) && !name.starts_with(prefix + kLockName) &&
        (of_any_user || (lstat(path.c_str(), &file) == 0 && file.st_uid == geteuid()))) {
      names.insert(name);
    }
  }
  return names;
}

void RemoveLeftovers(const Names& names) {
  size_t removed = 0;
  for (const std::string& name : names) {
    std::error_code error;
    removed += fs::remove(InShm(name), error) ? 1 : 0;
    if (error) {
      Log(Severity::kWarning, "cannot remove {}: {}", InShm(name).string(), error.message());
    }
  }
  if (removed > 0) {
    Log(Severity::kInfo, "removed {} that an earlier run left in {}", Count(removed, "file"),
        kShmDirectory);
  }
}

Names RunsOf(const Names& names) {
  Names runs;
  for (const std::string& name : names) {
    runs.insert(RunPrefixOf(name));
  }
  runs.erase("");
  return runs;
}

Names SavedRuns(const SavedItems& items) {
  Names names;
  for (const auto& [key, item] : items) {
    if (key.starts_with(kRunKey)) {
      names.insert(item.region_prefix());
    }
  }
  return RunsOf(names);
}

Names FilesOfLeases(const SavedItems& items) {
  Names files;
  for (const auto& [key, item] : items) {
    if (item.has_lease() && items.contains(JournalKey(SessionId{item.lease().session_id()}))) {
      files.insert(item.lease().file());
    }
  }
  return files;
}

}  // namespace

std::string RegionPrefix(const std::string& instance, const std::string& socket) {
  if (!instance.empty()) {
    return fmt::format("{}{}.", kNameStart, instance);
  }
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(socket, error), error);
  const std::string path = error ? socket : resolved.string();
  // Unlike std::hash, this is the same in every build.
  constexpr uint64_t kEcmaPolynomial = 0x42f0e1eba9ea3693;
  const uint64_t hash =
      boost::crc<64, kEcmaPolynomial, 0, 0, false, false>(path.data(), path.size());
  return fmt::format("{}{:016x}.", kNameStart, hash);
}

Result<LockFile> ClaimPrefix(const std::string& prefix) {
  RETURN_IF_ERROR(CheckShmIsWritable());
  const std::string path = InShm(prefix + kLockName);
  return LockFile::Take(
      path, fmt::format("another daemon already holds {}. Daemons that share {} need different "
                        "--instance names",
                        path, kShmDirectory));
}

SavedItems EarlierRuns::TakeOver(SavedItems items) {
  const std::string old_prefix = InstancePrefixOf(items[kPrefixKey].region_prefix());
  if (!old_prefix.empty() && old_prefix != prefix_) {
    if (const Result<> taken = TakeOverFromInstance(old_prefix, items); !taken) {
      Log(Severity::kWarning, "ignoring the saved state: {}", taken.error().message());
      items.clear();
    }
  }
  const Names kept = FilesOfLeases(items);
  Names leftovers = ListFiles(prefix_, /*of_any_user=*/!prefix_lock_.MayBeHeldByAnotherUser());
  std::erase_if(leftovers, [&](const std::string& name) { return kept.contains(name); });
  RemoveLeftovers(leftovers);

  runs_in_use_.merge(RunsOf(kept));
  runs_.insert(runs_in_use_.begin(), runs_in_use_.end());
  runs_.merge(SavedRuns(items));
  runs_.merge(RunsOf(leftovers));
  items[kPrefixKey].set_region_prefix(prefix_);
  for (const std::string& run : runs_) {
    items[kRunKey + run].set_region_prefix(run);
  }
  return items;
}

Result<> EarlierRuns::TakeOverFromInstance(const std::string& old_prefix, SavedItems& items) {
  // Taking it also removes the file that the last daemon locked.
  const Result<LockFile> old_lock = ClaimPrefix(old_prefix);
  Names files = ListFiles(old_prefix, /*of_any_user=*/false);
  Names runs = SavedRuns(items);
  if (runs.empty() && old_lock) {
    runs = RunsOf(files);
  }
  runs.merge(RunsOf(FilesOfLeases(items)));
  std::erase_if(files, [&](const std::string& name) { return !runs.contains(RunPrefixOf(name)); });
  // A later daemon with the old name would have removed these files, so our state must be a copy.
  if (!old_lock && !files.empty()) {
    return Forward(old_lock);
  }

  Log(Severity::kInfo, "the last daemon had another instance: taking over from {}", old_prefix);
  // Rename the files, or the next daemon of the old instance would remove them.
  for (auto& [key, item] : items) {
    const std::string old_name = item.lease().file();
    if (old_name.starts_with(old_prefix)) {
      item.mutable_lease()->set_file(prefix_ + old_name.substr(old_prefix.size()));
      if (files.contains(old_name) &&
          rename(InShm(old_name).c_str(), InShm(item.lease().file()).c_str()) == 0) {
        files.erase(old_name);
      }
    }
  }
  RemoveLeftovers(files);
  runs_.merge(runs);
  return {};
}

RegionList EarlierRuns::SelectOwn(RegionList listed, Journal& journal) {
  const bool owns_prefix = !prefix_lock_.MayBeHeldByAnotherUser();
  std::erase_if(listed, [&](const auto& region) {
    return !runs_.contains(RunPrefixOf(region.first)) &&
           !(owns_prefix && region.first.starts_with(prefix_));
  });
  // Nothing is left of the other runs, so the next daemon need not look for them.
  for (const std::string& run : runs_) {
    const auto first = listed.lower_bound(run);
    if (!runs_in_use_.contains(run) && (first == listed.end() || !first->first.starts_with(run))) {
      journal.Erase(kRunKey + run);
    }
  }
  return listed;
}

}  // namespace tensorlease::daemon
