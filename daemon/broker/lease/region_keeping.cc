// A region that has to stay registered because an ensemble failed. See kept_registrations.h.
#include <algorithm>

#include "broker/lease/regions.h"

namespace tensorlease::daemon {

bool Region::IsKept() const {
  return !kept_name_.empty() && regions_.Kept().Has(kept_name_);
}

void Region::KeepRegistered(const std::string& name, const std::string& ensemble) {
  // A client can free its own GPU memory at any time, so keeping that registered would not help.
  if (name != Name() || !IsRegistered() || (Borrowed() != nullptr && !OnHost())) {
    return;
  }
  saved::KeptRegistration kept;
  kept.set_name(kept_name_ = name);
  kept.set_key(Address().key);
  kept.set_ensemble(ensemble);
  kept.set_holds_memory(Borrowed() != nullptr || !OnHost());
  regions_.Kept().Keep(kept);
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
    regions_.Kept().NoteHoldsMemory(kept_name_);
  }
  if (std::ranges::count(pins_, Access::kWrite, &Held::access) == 0) {
    regions_.Kept().SaveAsIdle(kept_name_);
  }
}

// A kept region's pages can be freed only by dropping them. That would zero the memory of a client
// that still maps it, so wait for that client.
void Region::DrainKept() {
  if (IsKept()) {
    registration_.Drop();
  }
  open_in_client_ = AwaitsRelease();
  if (open_in_client_) {
    terms_.owner->leases.emplace(id_, shared_from_this());
  } else {
    terms_.owner->leases.erase(id_);
  }
}

bool Region::AwaitsRelease() const {
  return IsKept() && !released_ && !Owner().exit && Borrowed() == nullptr;
}

}  // namespace tensorlease::daemon
