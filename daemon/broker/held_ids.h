#pragma once

#include <map>
#include <set>
#include <string>

#include "broker/ids.h"

namespace tensorlease::daemon {

// Which sequence ids are in use on which models.
class HeldIds {
 public:
  // An ensemble passes an id on to its steps, which others may call too, so it holds it on all.
  static constexpr const char* kEveryModel = "";

  // False if it is taken.
  bool Claim(const SequenceId& id, const std::string& model) {
    std::set<std::string>& models = models_[id];
    const bool free = model == kEveryModel ? models.empty() : !models.contains(kEveryModel);
    return free && models.insert(model).second;
  }

  void Release(const SequenceId& id, const std::string& model) {
    std::set<std::string>& models = models_[id];
    models.erase(model);
    if (models.empty()) {
      models_.erase(id);
    }
  }

 private:
  std::map<SequenceId, std::set<std::string>> models_;
};

}  // namespace tensorlease::daemon
