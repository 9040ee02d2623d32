#pragma once

#include <cstdint>
#include <utility>

#include "base/result.h"
#include "base/scheduler.h"

namespace tensorlease::daemon {

// An amount in use. It changes only through charges, so it cannot drift.
class Account : Immovable {
 public:
  ~Account() { Expect(used_ == 0, "every charge is refunded"); }

  uint64_t Used() const { return used_; }

 private:
  friend class Charge;
  uint64_t used_ = 0;
};

// Adds an amount to an account until it is destroyed. Store it in the object that it pays for.
class Charge {
 public:
  Charge() = default;
  Charge(Account& account, uint64_t amount) : account_(&account), amount_(amount) {
    account.used_ += amount;
  }
  Charge(Charge&& other) noexcept { *this = std::move(other); }
  Charge& operator=(Charge&& other) noexcept {
    std::swap(account_, other.account_);
    std::swap(amount_, other.amount_);
    return *this;
  }
  ~Charge() {
    if (account_ != nullptr) {
      account_->used_ -= amount_;
    }
  }

  uint64_t Amount() const { return amount_; }

 private:
  Account* account_ = nullptr;
  uint64_t amount_ = 0;
};

}  // namespace tensorlease::daemon
