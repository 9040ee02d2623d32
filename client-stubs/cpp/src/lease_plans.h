// The layouts that a session has leased lately, so that a lease for each request costs no call. An
// entry may be stale: requests carry its revision, and the daemon refuses them if it is.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "deadline.h"
#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::internal {

class Session;

class LeasePlans {
 public:
  explicit LeasePlans(Session& session) : session_(session) {}

  std::shared_ptr<const v1::Layout> Plan(const v1::LayoutSpec& spec, Deadline deadline);
  // The model that a layout was planned for.
  std::shared_ptr<const v1::ModelInfo> Info(const v1::LayoutSpec& spec, const v1::Layout& layout,
                                            Deadline deadline);
  // Always asks the daemon.
  v1::DescribeModelResponse Describe(const std::string& model, const std::string& version,
                                     Deadline deadline);

  void Forget(const std::string& model);
  // Grows with each Forget.
  std::uint64_t generation() const { return generation_; }

 private:
  // A model's name, and its version or a serialised LayoutSpec.
  using Key = std::pair<std::string, std::string>;

  struct Entry {
    std::shared_ptr<const v1::Layout> layout;
    Deadline expiry;
  };

  Session& session_;
  std::atomic<std::uint64_t> generation_ = 0;
  std::mutex mutex_;
  std::map<Key, Entry> plans_;
  std::map<Key, std::shared_ptr<const v1::ModelInfo>> models_;
};

}  // namespace tensorlease::internal
