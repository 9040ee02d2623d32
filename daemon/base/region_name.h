// The names of the daemon's files, and of its regions in Triton:
//
//   file    tensorlease.INSTANCE.RUN.N
//   region  tensorlease.INSTANCE.RUN.N.SECRET
//
// Anyone can list the files. Whoever can reach Triton and knows a region's name can use its memory,
// so each registration has a random SECRET that only the daemon and Triton are told.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tensorlease::daemon {

inline constexpr std::string_view kNameStart = "tensorlease.";

// "tensorlease.INSTANCE." and "tensorlease.INSTANCE.RUN.". Empty if the name is too short.
std::string InstancePrefixOf(std::string_view name);
std::string RunPrefixOf(std::string_view name);

std::string WithSecret(std::string_view file_name, uint64_t secret);

// The text, with each region's name cut down to that of its file.
std::string WithoutSecrets(std::string text);

}  // namespace tensorlease::daemon
