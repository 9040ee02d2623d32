#pragma once

#include <algorithm>
#include <map>
#include <string>

#include "broker/memory.h"

namespace tensorlease::daemon {

// Memory in strings. A region's address, of either kind, is its name.
class FakeMemory final : public Memory {
 public:
  explicit FakeMemory(Pool pool) : pool_(std::move(pool)) {}

  Result<Pool> Locate(const std::string& /*device*/) override { return pool_; }

  Result<std::unique_ptr<Backing>> Allocate(const Allocation& allocation) override {
    if (full) {
      return Fail(v1::REASON_OUT_OF_MEMORY, "the fake memory is full");
    }
    return std::make_unique<FakeBacking>(*this, allocation);
  }

  // The bytes of each region that has not been freed.
  std::map<std::string, std::string> regions;
  bool full = false;

 private:
  class FakeBacking final : public Backing {
   public:
    FakeBacking(FakeMemory& memory, const Allocation& allocation)
        : memory_(memory),
          address_{.kind = allocation.pool.kind,
                   .byte_size = allocation.byte_size,
                   .path = allocation.name,
                   .key = allocation.name,
                   .ipc_handle = allocation.name} {
      Bytes().resize(allocation.byte_size);
    }
    ~FakeBacking() override { memory_.regions.erase(address_.key); }

    const RegionAddress& Address() const override { return address_; }

    Result<> Verify() const override {
      return Bytes().size() == address_.byte_size ? Result<>()
                                                  : Fail(v1::REASON_LEASE_LOST, "it was truncated");
    }

    Result<> Read(uint64_t offset, std::span<char> into) const override {
      return Verify().map([&] { Bytes().copy(into.data(), into.size(), offset); });
    }

    Result<> Write(uint64_t offset, std::span<const char> from) override {
      return Verify().map([&] { std::ranges::copy(from, &Bytes()[offset]); });
    }

   private:
    std::string& Bytes() const { return memory_.regions[address_.key]; }

    FakeMemory& memory_;
    RegionAddress address_;
  };

  Pool pool_;
};

}  // namespace tensorlease::daemon
