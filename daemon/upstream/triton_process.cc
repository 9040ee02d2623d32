#include "upstream/triton_process.h"

#include <absl/strings/ascii.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string_view>

#include "upstream/http/discovery.h"

namespace tensorlease::daemon {
namespace {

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

}  // namespace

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

std::optional<uint32_t> OwnerOfAddress(const std::string& address) {
  constexpr std::string_view kUnix = "unix:";
  if (address.starts_with(kUnix)) {
    struct stat file = {};
    const bool found = stat(address.substr(kUnix.size()).c_str(), &file) == 0;
    return found ? std::optional(file.st_uid) : std::nullopt;
  }
  for (const Endpoint& endpoint : Resolve(address).value_or(std::vector<Endpoint>())) {
    if (const std::optional<uint32_t> user = UserOfPort(endpoint)) {
      return user;
    }
  }
  return std::nullopt;
}

}  // namespace tensorlease::daemon
