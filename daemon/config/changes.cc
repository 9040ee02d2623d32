#include "config/changes.h"

#include <algorithm>
#include <iterator>
#include <map>

#include "config/keys.h"

namespace tensorlease::daemon {
namespace {

// The values that are set, by path.
using Values = std::map<std::string, std::string>;

void Gather(const SectionKey& section, const std::string& path, Values& values);

void Gather(const ValueKey& value, const std::string& path, Values& values) {
  if (const auto text = value.get()) {
    const bool names_file = value.contents != nullptr && !text->empty();
    values[path] = names_file ? *text + '\0' + *value.contents : *text;
  }
}

void Gather(const TableKey& table, const std::string& path, Values& values) {
  for (const std::string& name : table.names()) {
    Gather(table.entry(name), fmt::format("{}.{}", path, name), values);
  }
}

void Gather(const SectionKey& section, const std::string& path, Values& values) {
  for (const Key& key : section.keys) {
    const std::string key_path = path.empty() ? key.name : fmt::format("{}.{}", path, key.name);
    std::visit([&](const auto& content) { Gather(content, key_path, values); }, key.content);
  }
}

Values ValuesOf(Config& config) {
  Values values;
  Gather(KeysOf(config), "", values);
  return values;
}

}  // namespace

std::vector<std::string> ChangedKeys(Config before, Config after) {
  Values changed;
  std::ranges::set_symmetric_difference(ValuesOf(before), ValuesOf(after),
                                        std::inserter(changed, changed.end()));
  std::vector<std::string> paths;
  paths.reserve(changed.size());
  for (const auto& [path, value] : changed) {
    paths.push_back(path);
  }
  return paths;
}

}  // namespace tensorlease::daemon
