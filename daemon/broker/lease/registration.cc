#include "broker/lease/registration.h"

#include <algorithm>
#include <array>

#include "base/region_name.h"

namespace tensorlease::daemon {

const char* Registration::StateName() const {
  constexpr std::array kNames = {"absent", "registering", "ready", "fencing"};
  return kNames.at(static_cast<size_t>(state_));
}

void Registration::Register(const RegionAddress& address, uint64_t secret, Task then) {
  state_ = State::kRegistering;
  name_ = WithSecret(stem_, secret);
  auto on_reply = [this, name = name_, then = std::move(then)](const Result<>& registered) mutable {
    if (name != name_) {
      // We gave up on a hung upstream, but it has now answered, so undo the registration.
      if (registered) {
        upstream_.Unregister(name, kind_, [](const Result<>&) {});
      }
    } else if (registered) {
      state_ = State::kReady;
    } else if (registered.error().reason() == v1::REASON_REGISTRATION_FAILED) {
      refusal_ = registered.error();
      Drop();
    } else {
      state_ = State::kFencing;
    }
    then();
  };
  upstream_.Register(name_, address, std::move(on_reply));
}

void Registration::TryFence(Task then) {
  if (state_ != State::kFencing || name_.empty() || std::exchange(unregistering_, true)) {
    return;
  }
  auto on_reply = [this, name = name_, then = std::move(then)](const Result<>& gone) mutable {
    unregistering_ = false;
    if (gone && name == name_) {
      Drop();
    }
    then();
  };
  upstream_.Unregister(name_, kind_, std::move(on_reply));
}

void Registration::StartFence(const std::string& name, Task fenced) {
  if (name == name_) {
    state_ = State::kFencing;
    awaiting_fence_.push_back(std::move(fenced));
  } else {
    scheduler_.Soon(std::move(fenced));
  }
}

void Registration::Drop() {
  state_ = State::kAbsent;
  name_.clear();
  inherited_ = false;
  for (Task& fenced : std::exchange(awaiting_fence_, {})) {
    scheduler_.Soon(std::move(fenced));
  }
}

void Registration::Inherit() {
  state_ = State::kFencing;
  inherited_ = true;
}

void Registration::TakeOver() {
  std::string name = name_;
  Drop();
  name_ = std::move(name);
  state_ = State::kReady;
}

void Registration::FindInherited(const RegionList& listed) {
  if (!inherited_ || !name_.empty()) {
    return;
  }
  // The last daemon's instance name may have differed, so try each prefix in the list.
  const std::string ending = stem_.substr(InstancePrefixOf(stem_).size()) + ".";
  for (auto first = listed.begin(); first != listed.end();) {
    const std::string prefix = InstancePrefixOf(first->first);
    const auto found = listed.lower_bound(prefix + ending);
    if (found != listed.end() && found->first.starts_with(prefix + ending)) {
      name_ = found->first;
      return;
    }
    first = listed.upper_bound(std::max(first->first, prefix + '\xff'));
  }
  Drop();
}

}  // namespace tensorlease::daemon
