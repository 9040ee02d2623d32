#pragma once

#include <memory>
#include <string>
#include <utility>

#include "broker/memory.h"

namespace tensorlease::daemon {

// A kind of memory that this daemon can never have.
class AbsentMemory final : public Memory {
 public:
  explicit AbsentMemory(std::string why) : why_(std::move(why)) {}

  Result<Pool> Locate(const std::string& /*device*/) override { return Refusal(); }
  Result<std::unique_ptr<Backing>> Allocate(const Allocation& /*allocation*/) override {
    return Refusal();
  }
  std::string Problem() const override { return why_; }

 private:
  Failure Refusal() const { return Fail(v1::REASON_MEMORY_UNAVAILABLE, "{}", why_); }

  std::string why_;
};

}  // namespace tensorlease::daemon
