#include "cli/packaged.h"

#include <filesystem>

#include "config/values.h"

namespace tensorlease::daemon {
namespace {

std::optional<PackagedInstance> InstanceAt(const std::filesystem::path& path,
                                           std::string (PackagedInstance::*place)() const) {
  PackagedInstance instance = {.name = path.stem()};
  std::error_code error;
  // By its folder alone, since the file may be absent, or a link to elsewhere.
  const auto resolved = [&error](const std::filesystem::path& file) {
    const std::filesystem::path folder = std::filesystem::absolute(file, error).parent_path();
    return std::filesystem::weakly_canonical(folder, error) / file.filename();
  };
  if (ParseInstance(instance.name) && resolved(path) == resolved((instance.*place)())) {
    return instance;
  }
  return std::nullopt;
}

}  // namespace

std::optional<PackagedInstance> PackagedInstance::OfFile(const std::string& path) {
  return InstanceAt(path, &PackagedInstance::File);
}

std::optional<PackagedInstance> PackagedInstance::OfSocket(const std::string& path) {
  return InstanceAt(path, &PackagedInstance::Socket);
}

}  // namespace tensorlease::daemon
