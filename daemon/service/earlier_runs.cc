#include "service/earlier_runs.h"

#include <algorithm>

#include "base/log.h"
#include "base/region_name.h"
#include "memory/shm_claim.h"

namespace tensorlease::daemon {
namespace {

constexpr const char* kPrefixKey = "region prefix";
constexpr const char* kRunKey = "run ";

std::set<std::string> RunsOf(const std::set<std::string>& names) {
  std::set<std::string> runs;
  for (const std::string& name : names) {
    runs.insert(RunPrefixOf(name));
  }
  runs.erase("");
  return runs;
}

std::set<std::string> SavedRuns(const SavedItems& items) {
  std::set<std::string> names;
  for (const auto& [key, item] : items) {
    if (key.starts_with(kRunKey)) {
      names.insert(item.region_prefix());
    }
  }
  return RunsOf(names);
}

std::set<std::string> FilesOfLeases(const SavedItems& items) {
  std::set<std::string> files;
  for (const auto& [key, item] : items) {
    if (item.has_lease() && items.contains(JournalKey(SessionId{item.lease().session_id()}))) {
      files.insert(item.lease().file());
    }
  }
  return files;
}

}  // namespace

EarlierRuns::EarlierRuns(const std::string& run_prefix, const LockFile& prefix_lock)
    : prefix_(InstancePrefixOf(run_prefix)), prefix_lock_(prefix_lock), runs_in_use_{run_prefix} {}

SavedItems EarlierRuns::TakeOver(SavedItems items) {
  const std::string old_prefix = InstancePrefixOf(items[kPrefixKey].region_prefix());
  if (!old_prefix.empty() && old_prefix != prefix_) {
    if (const Result<> taken = TakeOverFromInstance(old_prefix, items); !taken) {
      Log(Severity::kWarning, "ignoring the saved state: {}", taken.error().message());
      items.clear();
    }
  }
  const std::set<std::string> kept = FilesOfLeases(items);
  std::set<std::string> leftovers =
      ListFiles(prefix_, prefix_lock_.MayBeHeldByAnotherUser() ? Owners::kOurUser : Owners::kAny);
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
  std::set<std::string> files = ListFiles(old_prefix, Owners::kOurUser);
  std::set<std::string> runs = SavedRuns(items);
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
      if (files.contains(old_name) && RenameFile(old_name, item.lease().file())) {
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
