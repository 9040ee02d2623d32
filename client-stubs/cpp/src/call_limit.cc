#include "call_limit.h"

#include <utility>

namespace tensorlease::internal {
namespace {

constexpr std::size_t kMostOpenCalls = 4096;
constexpr std::size_t kMostOpenRequests = 3072;
// Each kind before kRequest may have this many more calls open than the next kind.
constexpr std::size_t kReservedPlaces = 128;
// The daemon stops reading from a connection whose open calls hold 256 MiB, and a Release would
// wait with the rest. The calls themselves may count for 64 MiB, and one more request for as much.
constexpr std::size_t kMostBytesForRequests = std::size_t{64} << 20U;
constexpr std::size_t kMostBytesForSteps = std::size_t{112} << 20U;
constexpr std::size_t kMostOpenOfOneSequence = 64;

std::size_t IndexOf(CallKind kind) {
  return static_cast<std::size_t>(kind);
}

}  // namespace

std::size_t CallLimit::Count(CallKind kind) const {
  return counts_.at(IndexOf(kind));
}

Call& CallLimit::Add(Call call) {
  const std::uint64_t number = call.number;
  Call& added = calls_.emplace(number, std::move(call)).first->second;
  ++counts_.at(IndexOf(added.options.kind));
  Enter(added);
  return added;
}

Call* CallLimit::Find(std::uint64_t number) {
  const auto found = calls_.find(number);
  return found == calls_.end() ? nullptr : &found->second;
}

void CallLimit::Remove(Call& call) {
  Leave(call);
  --counts_.at(IndexOf(call.options.kind));
  calls_.erase(calls_.find(call.number));
}

void CallLimit::Sift(const std::function<bool(Call&)>& visit) {
  for (auto next = calls_.begin(); next != calls_.end();) {
    if (Call& call = next++->second; visit(call)) {
      Remove(call);
    }
  }
}

Call* CallLimit::Next(CallKind last) {
  for (std::size_t kind = 0; kind <= IndexOf(last); ++kind) {
    if (!queues_.at(kind).empty() && HasPlace(static_cast<CallKind>(kind))) {
      return Find(*queues_.at(kind).begin());
    }
  }
  return nullptr;
}

void CallLimit::MarkSent(Call& call, std::uint64_t up_to) {
  Leave(call);
  call.sent_up_to = up_to;
  Enter(call);
}

void CallLimit::MarkUnsent(Call& call) {
  Leave(call);
  call.sent_up_to.reset();
  Enter(call);
}

// A Settle lasts as long as a hung model does, so Settles have a separate limit.
bool CallLimit::HasPlace(CallKind kind) const {
  constexpr std::size_t kMostOpenReleases = kMostOpenRequests + ((kKinds - 1) * kReservedPlaces);
  static_assert(kMostOpenReleases + kMostOpenSettles <= kMostOpenCalls);
  if ((kind == CallKind::kRequest && open_bytes_ >= kMostBytesForRequests) ||
      (kind == CallKind::kStep && open_bytes_ >= kMostBytesForSteps)) {
    return false;
  }
  return kind == CallKind::kSettle
             ? open_settles_ < kMostOpenSettles
             : open_others_ < kMostOpenReleases - (IndexOf(kind) * kReservedPlaces);
}

// Counts a call as open or queues it, whichever it is. Leave undoes that.
void CallLimit::Enter(const Call& call) {
  CallOrder* const order = call.options.order.get();
  if (call.sent_up_to) {
    ++(call.options.kind == CallKind::kSettle ? open_settles_ : open_others_);
    open_bytes_ += call.request.byte_size();
  } else if (order == nullptr) {
    queues_.at(IndexOf(call.options.kind)).insert(call.number);
  }
  if (order != nullptr) {
    if (call.sent_up_to) {
      ++order->open;
    } else {
      order->unsent.insert(call.number);
    }
    QueueFirstOf(*order);
  }
}

void CallLimit::Leave(const Call& call) {
  if (call.sent_up_to) {
    --(call.options.kind == CallKind::kSettle ? open_settles_ : open_others_);
    open_bytes_ -= call.request.byte_size();
  } else {
    Dequeue(call.number);
  }
  if (CallOrder* const order = call.options.order.get()) {
    order->open -= call.sent_up_to ? 1 : 0;
    order->unsent.erase(call.number);
    QueueFirstOf(*order);
  }
}

void CallLimit::Dequeue(std::uint64_t number) {
  for (std::set<std::uint64_t>& queue : queues_) {
    queue.erase(number);
  }
}

void CallLimit::QueueFirstOf(CallOrder& order) {
  Dequeue(std::exchange(order.queued, 0));
  const bool has_slot = order.has_slot;
  if (order.unsent.empty() || order.open >= (has_slot ? kMostOpenOfOneSequence : 1)) {
    return;
  }
  order.queued = *order.unsent.begin();
  const CallKind kind = calls_.at(order.queued).options.kind;
  queues_.at(IndexOf(kind == CallKind::kRequest && has_slot ? CallKind::kStep : kind))
      .insert(order.queued);
}

}  // namespace tensorlease::internal
