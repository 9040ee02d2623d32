// The caller's side of a request: Future and Stream.
#include "messages.h"
#include "pending_request.h"
#include "tensorlease/request.h"

namespace tensorlease {
namespace {

using internal::Deadline;
using internal::PendingRequest;

// A copy, so that a request that some thread waits on is never destroyed, not even in a child.
std::shared_ptr<PendingRequest> RequestOf(const internal::Handle<internal::RequestHandle>& handle) {
  return StateOf(handle)->pending;
}

}  // namespace

internal::RequestHandle::~RequestHandle() {
  if (cancel_when_dropped) {
    pending->Cancel();
  }
}

bool Future::Wait(Duration timeout) const {
  return RequestOf(*this)->Wait(Deadline(timeout));
}

Result Future::Get() const {
  std::optional<Result> result = RequestOf(*this)->Next();
  if (!result) {
    throw internal::Refusal(Reason::kInvalidRequest, "this future's result was taken already");
  }
  return std::move(*result);
}

void Future::Cancel() const {
  RequestOf(*this)->Cancel();
}

bool Stream::Wait(Duration timeout) const {
  return RequestOf(*this)->Wait(Deadline(timeout));
}

std::optional<Result> Stream::Next() const {
  return RequestOf(*this)->Next();
}

void Stream::Cancel() const {
  RequestOf(*this)->Cancel();
}

}  // namespace tensorlease
