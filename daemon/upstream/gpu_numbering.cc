#include "upstream/gpu_numbering.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <utility>
#include <vector>

#include "base/region_name.h"
#include "base/text.h"
#include "config/values.h"
#include "upstream/endpoint.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {
namespace {

using VisibleGpus = std::vector<std::string>;

constexpr size_t kUuidPrefixSize = 4;

// What /proc tells of a process, and Triton's API does not.
struct ProcessFacts {
  uint32_t uid = 0;
  GpuVisibility gpus;

  bool operator==(const ProcessFacts&) const = default;
};

// The numbers N of a folder's entries that are called PREFIX and N.
std::set<std::string> NumberedEntries(const std::string& folder, std::string_view prefix) {
  std::set<std::string> numbers;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.starts_with(prefix) && name.size() > prefix.size() &&
        std::ranges::all_of(name.substr(prefix.size()), absl::ascii_isdigit)) {
      numbers.insert(name.substr(prefix.size()));
    }
  }
  return numbers;
}

// What follows `start` in the first of a file's records that begins with it.
std::optional<std::string> RecordAfter(const std::string& path, char separator,
                                       std::string_view start) {
  std::ifstream file(path);
  for (std::string record; std::getline(file, record, separator);) {
    if (record.starts_with(start)) {
      return record.substr(start.size());
    }
  }
  return std::nullopt;
}

bool HasMapped(const std::string& pid, const std::string& file_name) {
  std::ifstream mappings(fmt::format("/proc/{}/maps", pid));
  for (std::string line; std::getline(mappings, line);) {
    if (line.find(file_name) != std::string::npos) {
      return true;
    }
  }
  return false;
}

// `pid` is a number, or "self".
std::optional<ProcessFacts> ReadProcess(const std::string& pid) {
  const std::string environment = fmt::format("/proc/{}/environ", pid);
  std::istringstream uids(
      RecordAfter(fmt::format("/proc/{}/status", pid), '\n', "Uid:").value_or(""));
  uint32_t real = 0;
  uint32_t effective = 0;
  if (!(uids >> real >> effective) || !std::ifstream(environment)) {
    return std::nullopt;
  }
  return ProcessFacts{
      .uid = effective,
      .gpus = {.devices = RecordAfter(environment, '\0', "CUDA_VISIBLE_DEVICES="),
               .order = RecordAfter(environment, '\0', "CUDA_DEVICE_ORDER="),
               .device_files = NumberedEntries(fmt::format("/proc/{}/root/dev", pid), "nvidia")}};
}

// Finds the process that maps a file whose name contains `file_name`. Unless the daemon is root, it
// sees only processes of its own user and group. Returns nothing if several match and they differ.
std::optional<ProcessFacts> FindProcessMapping(const std::string& file_name) {
  std::optional<ProcessFacts> found;
  for (const std::string& pid : NumberedEntries("/proc", "")) {
    if (auto facts = HasMapped(pid, file_name) ? ReadProcess(pid) : std::nullopt) {
      if (found && found != facts) {
        return std::nullopt;
      }
      found = std::move(facts);
    }
  }
  return found;
}

VisibleGpus SplitVisible(const std::optional<std::string>& devices) {
  return absl::StrSplit(devices.value_or(""), absl::ByAnyChar(", "), absl::SkipEmpty());
}

bool IsGpuUuid(const std::string& entry) {
  return entry.size() > kUuidPrefixSize && (entry.starts_with("GPU-") || entry.starts_with("MIG-"));
}

std::optional<int> GpuIndexIn(const std::string& entry) {
  int index = 0;
  return absl::SimpleAtoi(entry, &index) && index >= 0 ? std::optional(index) : std::nullopt;
}

int PositionAmong(const VisibleGpus& entries, const auto& is_wanted) {
  const auto found = std::ranges::find_if(entries, is_wanted);
  return found == entries.end() ? kUnseenGpu : static_cast<int>(found - entries.begin());
}

std::string AdviseOnTriton(std::optional<uint32_t> uid) {
  if (uid && uid != geteuid()) {
    return AdviseOneUser("Triton", UserName(*uid), UserName(geteuid()));
  }
  return fmt::format(
      "Likely causes: {}it sees no GPU; it is in another PID or IPC namespace than the daemon; or "
      "its device order differs (set cuda.devices.UUID.upstream_ordinal)",
      uid ? "" : fmt::format("it does not run as {}, as the daemon does; ", UserName(geteuid())));
}

std::string DoubtAboutNumber(const RegionAddress& address, std::optional<int> found) {
  const std::string key = fmt::format("cuda.devices.{}.upstream_ordinal", address.device);
  if (found == kUnseenGpu) {
    return fmt::format("Triton's CUDA_VISIBLE_DEVICES leaves out {}. Add it, or lease elsewhere",
                       address.device);
  }
  if (found && found != address.upstream_ordinal) {
    return fmt::format("{} is {}, but by Triton's environment it should be {}. Remove it", key,
                       address.upstream_ordinal, *found);
  }
  if (!found && !address.configured_ordinal) {
    return fmt::format(
        "Triton's number for {} is assumed to be {}, as in the daemon. A wrong one may give no "
        "error, only slow requests. Set {}",
        address.device, address.upstream_ordinal, key);
  }
  return {};
}

}  // namespace

std::optional<int> TranslateGpuNumber(const std::string& uuid, int our_number,
                                      const GpuVisibility& ours, const GpuVisibility& theirs) {
  const VisibleGpus their_list = SplitVisible(theirs.devices);
  if (theirs.devices && std::ranges::all_of(their_list, IsGpuUuid)) {
    // The driver accepts a prefix of a UUID.
    return PositionAmong(their_list, [&](const std::string& entry) {
      return absl::StartsWithIgnoreCase(uuid.substr(kUuidPrefixSize),
                                        entry.substr(kUuidPrefixSize));
    });
  }
  if (ours == theirs) {
    return our_number;
  }
  // Numbers in the two lists mean the same only if both processes count the same GPUs alike.
  if (ours.order != theirs.order || ours.device_files != theirs.device_files) {
    return std::nullopt;
  }
  std::optional<int> index = our_number;
  if (ours.devices) {
    const VisibleGpus our_list = SplitVisible(ours.devices);
    index = std::cmp_less(our_number, our_list.size()) ? GpuIndexIn(our_list.at(our_number))
                                                       : std::nullopt;
  }
  if (!index || !theirs.devices) {
    return index;
  }
  if (std::ranges::any_of(their_list, IsGpuUuid)) {
    return std::nullopt;
  }
  return PositionAmong(their_list,
                       [&](const std::string& entry) { return GpuIndexIn(entry) == index; });
}

struct GpuNumbering::Evidence {
  // Triton is known by its mapping of the canary's file. Blocks.
  static Evidence Gather(const UpstreamConfig& config, const std::string& canary_file) {
    Evidence evidence = {.daemon = ReadProcess("self"), .triton = FindProcessMapping(canary_file)};
    const std::optional<uint32_t> uid = evidence.triton ? evidence.triton->uid : config.user;
    evidence.advice = ValidUtf8(AdviseOnTriton(uid ? uid : OwnerOfAddress(config.address)));
    return evidence;
  }

  std::optional<ProcessFacts> daemon;
  std::optional<ProcessFacts> triton;
  // Empty until it has been gathered.
  std::string advice;
};

void GpuNumbering::Translate(RegionAddress address, Function<void(const RegionAddress&)> done) {
  if (evidence_ == nullptr) {
    evidence_ = std::make_shared<Evidence>();
  }
  if (evidence_->advice.empty()) {
    // If Forget is called meanwhile, the result is dropped and gathered again.
    auto on_gathered = [this, slot = evidence_, address,
                        done = std::move(done)](Evidence gathered) mutable {
      *slot = std::move(gathered);
      Translate(std::move(address), std::move(done));
    };
    const std::string canary_file = WithoutSecrets(triton_.canary.RegionName());
    triton_.loop.Offload(std::bind_front(Evidence::Gather, triton_.config, canary_file),
                         std::move(on_gathered));
    return;
  }
  std::optional<int> found;
  if (evidence_->daemon && evidence_->triton) {
    found = TranslateGpuNumber(address.device, address.upstream_ordinal, evidence_->daemon->gpus,
                               evidence_->triton->gpus);
  }
  if (found && found != kUnseenGpu) {
    address.upstream_ordinal = *found;
  }
  address.upstream_ordinal = address.configured_ordinal.value_or(address.upstream_ordinal);
  address.ipc_advice = evidence_->advice;

  v1::UpstreamGpu& gpu = gpus_[address.device];
  gpu.set_device(address.device);
  gpu.set_ordinal(address.upstream_ordinal);
  gpu.set_doubt(DoubtAboutNumber(address, found));
  done(address);
}

void GpuNumbering::Report(v1::UpstreamStatus& status) const {
  for (const auto& [uuid, gpu] : gpus_) {
    *status.add_gpus() = gpu;
  }
}

}  // namespace tensorlease::daemon
