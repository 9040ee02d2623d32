#include "upstream/gpu_numbering.h"

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <unistd.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "base/text.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

using VisibleGpus = std::vector<std::string>;

constexpr size_t kUuidPrefixSize = 4;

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

GpuNumbering::GpuNumbering(Scheduler& scheduler, const UpstreamConfig& config,
                           std::string canary_file)
    : scheduler_(scheduler),
      upstream_address_(config.address),
      upstream_user_(config.user),
      canary_file_(std::move(canary_file)) {}

void GpuNumbering::Translate(RegionAddress address, Function<void(const RegionAddress&)> done) {
  if (evidence_) {
    done(Apply(*evidence_, std::move(address)));
    return;
  }
  auto on_gathered = [this, began_at = times_forgotten_, address = std::move(address),
                      done = std::move(done)](const Evidence& evidence) mutable {
    if (began_at == times_forgotten_) {
      evidence_ = evidence;
    }
    Translate(std::move(address), std::move(done));
  };
  scheduler_.Offload([this] { return Gather(); }, std::move(on_gathered));
}

void GpuNumbering::Forget() {
  evidence_.reset();
  ++times_forgotten_;
}

void GpuNumbering::Report(v1::UpstreamStatus& status) const {
  for (const auto& [uuid, gpu] : gpus_) {
    *status.add_gpus() = gpu;
  }
}

GpuNumbering::Evidence GpuNumbering::Gather() const {
  Evidence evidence = {.daemon = ReadProcess("self"), .triton = FindProcessMapping(canary_file_)};
  const std::optional<uint32_t> uid = evidence.triton ? evidence.triton->uid : upstream_user_;
  evidence.advice = ValidUtf8(AdviseOnTriton(uid ? uid : OwnerOfAddress(upstream_address_)));
  return evidence;
}

RegionAddress GpuNumbering::Apply(const Evidence& evidence, RegionAddress address) {
  std::optional<int> found;
  if (evidence.daemon && evidence.triton) {
    found = TranslateGpuNumber(address.device, address.upstream_ordinal, evidence.daemon->gpus,
                               evidence.triton->gpus);
  }
  if (found && found != kUnseenGpu) {
    address.upstream_ordinal = *found;
  }
  address.upstream_ordinal = address.configured_ordinal.value_or(address.upstream_ordinal);
  address.ipc_advice = evidence.advice;

  v1::UpstreamGpu& gpu = gpus_[address.device];
  gpu.set_device(address.device);
  gpu.set_ordinal(address.upstream_ordinal);
  gpu.set_doubt(DoubtAboutNumber(address, found));
  return address;
}

}  // namespace tensorlease::daemon
