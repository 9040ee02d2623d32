// The half of Region that deals with the upstream.
//
// A late request finds its region by name, so each registration gets a new, unguessable name, and
// only after the upstream has dropped the last one. An adopted region starts out fencing, under the
// name that the last daemon gave it.
#include <algorithm>
#include <functional>

#include "base/region_name.h"
#include "broker/lease/regions.h"

namespace tensorlease::daemon {
namespace {

// Returns the name under which the last daemon registered this file; empty if there is none.
std::string FindInherited(const RegionList& listed, const std::string& file_name) {
  // The last daemon's instance name may have differed, so try each prefix in the list.
  const std::string ending = file_name.substr(InstancePrefixOf(file_name).size()) + ".";
  for (auto first = listed.begin(); first != listed.end();) {
    const std::string prefix = InstancePrefixOf(first->first);
    const auto found = listed.lower_bound(prefix + ending);
    if (found != listed.end() && found->first.starts_with(prefix + ending)) {
      return found->first;
    }
    first = listed.upper_bound(std::max(first->first, prefix + '\xff'));
  }
  return {};
}

}  // namespace

bool Region::IsCopied() const {
  if (!IsAbsent()) {
    return false;
  }
  // If Triton refuses only GPU memory, falling back to host memory is better than copying.
  const Upstream::Copies policy = context_.upstream.CopyPolicy();
  return policy == Upstream::Copies::kAll ||
         (policy == Upstream::Copies::kIfRefused && OnHost() && refusal_);
}

void Region::UpstreamChanged() {
  refusal_.reset();
  ReconcileSoon();
}

void Region::WhenReady(Done<> ready) {
  refusal_.reset();
  awaiting_ready_.push_back(std::move(ready));
  ReconcileSoon();
}

void Region::Fence(const std::string& name, Task fenced) {
  regions_.kept.Forget(name);
  if (name == name_) {
    registration_ = Registration::kFencing;
    awaiting_fence_.push_back(std::move(fenced));
  } else {
    context_.scheduler.Soon(std::move(fenced));
  }
  ReconcileSoon();
}

void Region::Listed(const RegionList& listed, const std::string& name_then) {
  if (inherited_ && name_.empty()) {
    name_ = FindInherited(listed, file_name_);
    if (name_.empty()) {
      DropRegistration();
    }
  }
  if (inherited_ && regions_.kept.WasHandedOverIdle(name_)) {
    // Keep using the inherited name instead of fencing it.
    kept_name_ = name_;
    DropRegistration();
    name_ = kept_name_;
    registration_ = Registration::kReady;
  } else if (inherited_) {
    // Only a fence shows that the last daemon's requests no longer write.
    regions_.kept.Forget(name_);
  }
  if (!name_then.empty() && name_then == name_ && !listed.contains(name_)) {
    DropRegistration();
  }
  ReconcileSoon();
}

void Region::StepRegistration() {
  if (!context_.upstream.Available()) {
    // We cannot fence while the upstream is down. A file can still be removed, because the
    // upstream's mapping keeps its pages. Its name is unregistered when the upstream is back.
    if (tenure_ == Tenure::kDraining && (OnHost() || IsBorrowed() || regions_.exiting)) {
      DropRegistration();
    }
    return;
  }
  if (IsAbsent() && NeedsRegistration() && !refusal_ && !IsCopied()) {
    RegisterInTurn();
  }
  if (IsRegistered() && !NeedsRegistration() && pins_.empty() && !IsKept()) {
    registration_ = Registration::kFencing;
  }
  if (registration_ == Registration::kFencing && !name_.empty() && !unregistering_) {
    unregistering_ = true;
    auto on_reply = [this, self = shared_from_this(), name = name_](const Result<>& gone) {
      unregistering_ = false;
      if (gone && name == name_) {
        DropRegistration();
      }
      Reconcile();
    };
    context_.upstream.Unregister(name_, terms_.pool.kind, std::move(on_reply));
  }
}

void Region::RegisterInTurn() {
  const bool is_awaited = granted_ || !pins_.empty() || !awaiting_ready_.empty();
  if (!is_awaited && regions_.AreManyRegistering()) {
    regions_.to_register.insert(id_);
  } else if (CheckAddress()) {
    ++regions_.registrations;
    ++regions_.registering;
    registration_ = Registration::kRegistering;
    name_ = WithSecret(file_name_, context_.new_secret());
    context_.upstream.Register(name_, Address(),
                               std::bind_front(&Region::OnRegistered, shared_from_this(), name_));
  }
}

void Region::OnRegistered(const std::string& name, const Result<>& registered) {
  --regions_.registering;
  if (name != name_) {
    // We gave up on a hung upstream, but it has now answered, so undo the registration.
    if (registered) {
      context_.upstream.Unregister(name, terms_.pool.kind, [](const Result<>&) {});
    }
  } else if (registered) {
    registration_ = Registration::kReady;
  } else if (registered.error().reason() == v1::REASON_REGISTRATION_FAILED) {
    refusal_ = registered.error();
    DropRegistration();
  } else {
    registration_ = Registration::kFencing;
  }
  // The owner of a file can put another in its place while the upstream opens it.
  const bool may_be_another = IsBorrowed() && IsRegistered();
  // The upstream gives the same error for a deleted file as for one that it may not open.
  const bool may_be_gone = refusal_ && NeedsRegistration();
  if (may_be_another || may_be_gone) {
    CheckAddress();
  }
  Reconcile();
  regions_.RegisterWaiting();
}

bool Region::CheckAddress() {
  const Result<> intact = backing_->VerifyAddress();
  if (!intact) {
    Lose(intact.error().message());
  }
  return intact.has_value();
}

void Region::DropRegistration() {
  registration_ = Registration::kAbsent;
  name_.clear();
  inherited_ = false;
  context_.scheduler.Wake(awaiting_fence_);
}

bool Region::IsKept() const {
  return regions_.kept.Has(kept_name_);
}

void Region::KeepRegistered(const std::string& name, const std::string& ensemble) {
  // A client can free its own GPU memory at any time, so keeping that registered would not help.
  if (name != name_ || !IsRegistered() || (IsBorrowed() && !OnHost())) {
    return;
  }
  saved::KeptRegistration kept;
  kept.set_name(kept_name_ = name);
  kept.set_key(Address().key);
  kept.set_ensemble(ensemble);
  kept.set_holds_memory(IsBorrowed() || !OnHost());
  regions_.kept.Keep(kept);
}

bool Region::MustStayRegistered() const {
  return IsKept() || std::ranges::any_of(pins_, [](const Held& held) {
           return held.for_ensemble && held.access == Access::kRead;
         });
}

void Region::PrepareHandOver() {
  if (!IsKept() || tenure_ == Tenure::kGone) {
    return;
  }
  if (OnHost() && open_in_client_ && Owner().ended) {
    Save();
  } else if (tenure_ == Tenure::kDraining) {
    regions_.kept.NoteHoldsMemory(kept_name_);
  }
  if (std::ranges::count(pins_, Access::kWrite, &Held::access) == 0) {
    regions_.kept.Save(kept_name_, /*idle=*/true);
  }
}

}  // namespace tensorlease::daemon
