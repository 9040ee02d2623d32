// The page that the daemon registers with Triton, to find out whether Triton still has its regions.
#pragma once

#include <memory>
#include <string>

#include "broker/memory.h"

namespace tensorlease::daemon {

class CanaryFile {
 public:
  CanaryFile(Memory& memory, const std::string& run_prefix);

  // What to register it as.
  const std::string& RegionName() const { return region_name_; }

  // Makes the file if it is not there, or not whole.
  Result<RegionAddress> Address();

  void Remove() { backing_.reset(); }

 private:
  Memory& memory_;
  std::string file_name_;
  std::string region_name_;
  bool file_name_used_ = false;
  std::unique_ptr<Backing> backing_;
};

}  // namespace tensorlease::daemon
