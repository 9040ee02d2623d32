// What a session remembers about models, so that a request with known shapes costs one call. An
// entry may be stale: requests carry its revision, and the daemon refuses them if it is.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "deadline.h"
#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::internal {

class Session;

class Catalogue {
 public:
  explicit Catalogue(Session& session) : session_(session) {}

  std::shared_ptr<const v1::Layout> Plan(const v1::LayoutSpec& spec, Deadline deadline);
  // The model that a layout was planned for.
  std::shared_ptr<const v1::ModelInfo> Info(const v1::LayoutSpec& spec, const v1::Layout& layout,
                                            Deadline deadline);
  // Always asks the daemon.
  v1::DescribeModelResponse Describe(const std::string& model, const std::string& version,
                                     Deadline deadline);

  void Forget(const std::string& model);

 private:
  // A model's name, and its version or a serialised LayoutSpec.
  using Key = std::pair<std::string, std::string>;

  Session& session_;
  std::mutex mutex_;
  std::map<Key, std::shared_ptr<const v1::Layout>> plans_;
  std::map<Key, std::shared_ptr<const v1::ModelInfo>> models_;
};

}  // namespace tensorlease::internal
