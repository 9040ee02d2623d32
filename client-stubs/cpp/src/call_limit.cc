#include "call_limit.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace tensorlease::internal {
namespace {

constexpr std::size_t kMostOpenRequests = 3072;
constexpr std::size_t kPlaceBytes = std::size_t{32} << 10U;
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
  added.places = std::min(1 + (added.request.byte_size() / kPlaceBytes), kMostOpenRequests);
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
  Call* next = nullptr;
  for (const CallShare* share : waiting_) {
    const CallKind kind = share->kind;
    Call* const first = Find(*share->queue.begin());
    const std::size_t most = kind == CallKind::kSettle ? kMostOpenSettles : kMostOpenRequests;
    if (kind > last || share->taken + first->places > most) {
      continue;
    }
    if (next == nullptr || kind < last || first->number < next->number) {
      next = first;
      last = kind;
    }
  }
  return next;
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

// Counts a call as open or queues it, whichever it is. Leave undoes that.
void CallLimit::Enter(Call& call) {
  CallOrder* const order = call.options.order.get();
  if (call.sent_up_to) {
    call.share->taken += call.places;
  } else if (order == nullptr) {
    Queue(call, call.options.kind);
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
    call.share->taken -= call.places;
  } else if (call.share != nullptr) {
    Dequeue(call);
  }
  if (CallOrder* const order = call.options.order.get()) {
    order->open -= call.sent_up_to ? 1 : 0;
    order->unsent.erase(call.number);
    QueueFirstOf(*order);
  }
}

void CallLimit::Queue(Call& call, CallKind kind) {
  call.share = &shares_[{kind, call.options.model}];
  call.share->kind = kind;
  if (call.share->queue.empty()) {
    waiting_.push_back(call.share);
  }
  call.share->queue.insert(call.number);
}

void CallLimit::Dequeue(const Call& call) {
  if (call.share->queue.erase(call.number) > 0 && call.share->queue.empty()) {
    std::erase(waiting_, call.share);
  }
}

void CallLimit::QueueFirstOf(CallOrder& order) {
  if (const Call* queued = Find(std::exchange(order.queued, 0))) {
    Dequeue(*queued);
  }
  const bool has_slot = order.has_slot;
  if (order.unsent.empty() || order.open >= (has_slot ? kMostOpenOfOneSequence : 1)) {
    return;
  }
  order.queued = *order.unsent.begin();
  Call& first = calls_.at(order.queued);
  const CallKind kind = first.options.kind;
  Queue(first, kind == CallKind::kRequest && has_slot ? CallKind::kStep : kind);
}

}  // namespace tensorlease::internal
