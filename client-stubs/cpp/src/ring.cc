// A ring lends a slot out as a pool lends a lease: whatever holds any of its memory holds the slot.
#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "io.h"
#include "messages.h"
#include "tensorlease/model.h"

namespace tensorlease {
namespace internal {

using Slot = std::vector<Hold>;

// Apart from RingState, since the last slot may come back on the lane's thread.
struct FreeSlots {
  std::mutex mutex;
  std::condition_variable returned;
  std::deque<Slot> slots;
};

struct RingState {
  Blueprint blueprint;
  std::shared_ptr<FreeSlots> free;
};

namespace {

// Zeroes a slot, or leases anew if it is lost. If that fails, it is left empty, for the next try.
void Renew(Slot& slot, const Blueprint& blueprint, Deadline deadline) {
  const auto is_clean = [](const Hold& part) { return part->ledger->IsClean(part->info.id); };
  if (slot.empty() || !std::ranges::all_of(slot, is_clean)) {
    slot.clear();
    slot = blueprint.LeaseParts(deadline, Deadline(Duration::zero()));
    return;
  }
  for (const Hold& part : slot) {
    part->Zero();
  }
}

// The same leases, under holds that together bring the slot back when the last of them goes.
std::vector<Hold> Lend(Slot slot, const RingState& from, Deadline deadline) {
  const auto bring_back = [ring = std::weak_ptr(from.free), origin = Origin()](Slot* lent) {
    const std::unique_ptr<Slot> returned(lent);
    const std::shared_ptr<FreeSlots> free = ring.lock();
    if (free && !origin.inherited()) {
      const std::scoped_lock lock(free->mutex);
      free->slots.push_back(std::move(*returned));
      free->returned.notify_one();
    }
  };
  const std::shared_ptr<Slot> loan(new Slot(std::move(slot)), bring_back);
  Renew(*loan, from.blueprint, deadline);
  std::vector<Hold> holds;
  for (const Hold& part : *loan) {
    holds.emplace_back(loan, part.get());
  }
  return holds;
}

}  // namespace
}  // namespace internal

Ring Model::LeaseRing(std::size_t slots, const Layout& layout, Duration timeout,
                      Duration wait) const {
  if (slots == 0) {
    throw internal::Refusal(Reason::kInvalidRequest, "a ring needs at least one slot");
  }
  const internal::Deadline deadline(timeout);
  return StateOf(*this)->connection->InSession(deadline, [&](const auto& session) {
    internal::RingState ring{
        .blueprint = internal::Blueprint(StateOf(*this), session, layout, deadline),
        .free = std::make_shared<internal::FreeSlots>()};
    const internal::Deadline room_by(wait);
    while (ring.free->slots.size() < slots) {
      ring.free->slots.push_back(ring.blueprint.LeaseParts(deadline, room_by));
    }
    return Ring(std::make_shared<internal::RingState>(std::move(ring)));
  });
}

Io Ring::Acquire(Duration timeout) const {
  const internal::RingState& ring = *StateOf(*this);
  ring.blueprint.session->origin().Check("ring");
  const std::shared_ptr<internal::FreeSlots> free = ring.free;

  const internal::Deadline deadline(timeout);
  std::unique_lock lock(free->mutex);
  if (!free->returned.wait_until(lock, deadline.time(), [&free] { return !free->slots.empty(); })) {
    throw internal::Refusal(Reason::kTimeout,
                            "no slot of the ring came free in time: requests are still using "
                            "them, or their results and views are still alive");
  }
  internal::Slot slot = std::move(free->slots.front());
  free->slots.pop_front();
  lock.unlock();
  return Io(std::make_shared<internal::IoState>(ring.blueprint,
                                                internal::Lend(std::move(slot), ring, deadline)));
}

}  // namespace tensorlease
