// The caller's side of a flight: Future and Stream.
#include "flight.h"
#include "messages.h"
#include "tensorlease/request.h"

namespace tensorlease {
namespace {

using internal::Deadline;
using internal::Flight;

// A copy, so that a flight that some thread waits on is never destroyed, not even in a child.
std::shared_ptr<Flight> FlightOf(const internal::Handle<internal::FlightHandle>& handle) {
  return StateOf(handle)->flight;
}

}  // namespace

internal::FlightHandle::~FlightHandle() {
  if (cancel_when_dropped) {
    flight->Cancel();
  }
}

bool Future::Wait(Duration timeout) const {
  return FlightOf(*this)->Wait(Deadline(timeout));
}

Result Future::Get() const {
  std::optional<Result> result = FlightOf(*this)->Next();
  if (!result) {
    throw internal::Refusal(Reason::kInvalidRequest, "this future's result was taken already");
  }
  return std::move(*result);
}

void Future::Cancel() const {
  FlightOf(*this)->Cancel();
}

bool Stream::Wait(Duration timeout) const {
  return FlightOf(*this)->Wait(Deadline(timeout));
}

std::optional<Result> Stream::Next() const {
  return FlightOf(*this)->Next();
}

void Stream::Cancel() const {
  FlightOf(*this)->Cancel();
}

}  // namespace tensorlease
