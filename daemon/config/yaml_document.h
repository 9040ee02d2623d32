#pragma once

#include <yaml-cpp/yaml.h>

#include <string_view>

#include "base/result.h"

namespace tensorlease::daemon {

// A file's one document, or a null node if it is empty. An error starts with "FILE:LINE: ".
Result<YAML::Node> ParseYamlDocument(std::string_view bytes, std::string_view file);

}  // namespace tensorlease::daemon
