// A region as the next daemon, its client and the status see it.
#include <array>

#include "base/text.h"
#include "broker/lease/region.h"

namespace tensorlease::daemon {

void Region::Save() const {
  saved::Item item;
  saved::Lease& lease = *item.mutable_lease();
  lease.set_id(Number(id_));
  lease.set_session_id(Number(Owner().id));
  lease.set_byte_size(terms_.byte_size);
  lease.set_file(OnHost() ? file_name_ : "");
  lease.set_inode(backing_->Address().inode);
  lease.set_fallback_reason(terms_.fallback_reason);
  lease.set_borrowed_key(Borrowed() != nullptr ? Address().key : "");
  context_.journal.Put(JournalKey(id_), item);
}

v1::LeaseInfo Region::Info() const {
  v1::LeaseInfo info;
  info.set_id(Number(id_));
  info.set_byte_size(terms_.byte_size);
  info.set_memory(terms_.pool.kind);
  info.set_fallback_reason(terms_.fallback_reason);
  if (OnHost()) {
    info.set_path(backing_->Address().path);
  } else {
    info.set_device(terms_.pool.name);
    info.set_cuda_ipc_handle(backing_->Address().ipc_handle);
    info.set_cuda_ipc_advice(backing_->Address().ipc_advice);
  }
  return info;
}

v1::LeaseStatus Region::Status() const {
  constexpr std::array kTenures = {"allocating", "leased", "draining", "draining"};
  v1::LeaseStatus status;
  status.set_id(Number(id_));
  status.set_session_id(Number(Owner().id));
  status.set_state(lost_ && tenure_ == Tenure::kLeased ? "lost"
                                                       : kTenures.at(static_cast<size_t>(tenure_)));
  status.set_registration(IsCopied() ? "copied" : registration_.StateName());
  status.set_memory(terms_.pool.name);
  status.set_byte_size(terms_.byte_size);
  status.set_age_ms(Milliseconds(context_.scheduler.Now() - created_));
  status.set_pins(pins_.size());
  status.set_path(backing_ != nullptr ? ValidUtf8(Address().path) : "");
  status.set_borrowed(Borrowed() != nullptr);
  if (Borrowed() != nullptr && IsInService()) {
    status.set_shared_with(Borrowed()->CountOtherOwners(*this));
  }
  status.set_fallback_reason(terms_.fallback_reason);
  return status;
}

}  // namespace tensorlease::daemon
