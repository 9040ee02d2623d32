#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <string>

#include "broker/ids.h"
#include "broker/model.h"

namespace tensorlease::daemon {

// Which sequence ids are in use on which models.
class HeldIds {
 public:
  using Models = std::set<std::string>;

  // False if it is taken on any of them.
  bool Claim(const SequenceId& id, const Models& wanted) {
    Models& held = models_[id];
    const auto is_held = [&](const std::string& model) {
      return model == Model::kAnyModel ? !held.empty() : held.contains(model);
    };
    if (held.contains(Model::kAnyModel) || std::ranges::any_of(wanted, is_held)) {
      return false;
    }
    held.insert(wanted.begin(), wanted.end());
    return true;
  }

  bool IsHeld(const SequenceId& id) const { return models_.contains(id); }

  void Release(const SequenceId& id, const Models& released) {
    Models& held = models_[id];
    std::erase_if(held, [&](const std::string& model) { return released.contains(model); });
    if (held.empty()) {
      models_.erase(id);
    }
  }

 private:
  std::map<SequenceId, Models> models_;
};

}  // namespace tensorlease::daemon
