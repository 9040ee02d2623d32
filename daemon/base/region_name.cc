#include "base/region_name.h"

#include <fmt/core.h>

namespace tensorlease::daemon {
namespace {

constexpr size_t kSecretDigits = 16;

// The first parts of a name, each with its dot. Empty if it has fewer.
std::string_view FirstParts(std::string_view name, int count) {
  size_t size = 0;
  for (int part = 0; part < count; ++part) {
    const size_t dot = name.find('.', size);
    if (dot == std::string_view::npos) {
      return {};
    }
    size = dot + 1;
  }
  return name.substr(0, size);
}

}  // namespace

std::string InstancePrefixOf(std::string_view name) {
  return std::string(FirstParts(name, 2));
}

std::string RunPrefixOf(std::string_view name) {
  return std::string(FirstParts(name, 3));
}

std::string WithSecret(std::string_view file_name, uint64_t secret) {
  return fmt::format("{}.{:0{}x}", file_name, secret, kSecretDigits);
}

std::string WithoutSecrets(std::string text) {
  // No file name is longer than this. The bound matters because a text may quote megabytes of
  // input.
  constexpr size_t kMostNameBytes = 256 + kSecretDigits;
  for (size_t start = text.find(kNameStart); start != std::string::npos;
       start = text.find(kNameStart, start + 1)) {
    const std::string_view name = std::string_view(text).substr(start, kMostNameBytes);
    const size_t stem = FirstParts(name, 4).size();
    const std::string_view secret = name.substr(stem, kSecretDigits);
    if (secret.size() == kSecretDigits &&
        secret.find_first_not_of("0123456789abcdef") == std::string_view::npos) {
      text.erase(start + stem - 1, 1 + kSecretDigits);
    }
  }
  return text;
}

}  // namespace tensorlease::daemon
