// A ring lends out its slots. A slot stays in use while anything refers to its memory.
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

struct Slot {
  std::vector<Hold> parts;
  // Of the model that they were leased for.
  std::uint64_t revision = 0;
};

// This is separate from RingState, since the last slot may return on the connection's thread.
struct FreeSlots {
  std::mutex mutex;
  std::condition_variable_any returned;
  std::deque<Slot> slots;
};

struct RingState {
  RingState(Layout wanted, LeasePlan plan)
      : wanted(std::move(wanted)), model(plan.model), last_plan(std::move(plan)) {}

  // Plans the layout again in a new session, and after any model has changed.
  LeasePlan PlanIn(const std::shared_ptr<Session>& session, Deadline deadline) {
    if (const std::scoped_lock lock(plan_mutex);
        last_plan.session == session && last_plan.generation == session->plans().generation()) {
      return last_plan;
    }
    LeasePlan plan(model, session, wanted, deadline);
    const std::scoped_lock lock(plan_mutex);
    last_plan = plan;
    return plan;
  }

  const Origin origin;
  const Layout wanted;
  const std::shared_ptr<const ModelState> model;
  const std::shared_ptr<FreeSlots> free = std::make_shared<FreeSlots>();
  std::mutex plan_mutex;
  LeasePlan last_plan;
};

namespace {

Slot LeaseSlot(const LeasePlan& plan, Deadline deadline, Deadline room_by) {
  return {.parts = plan.LeaseParts(deadline, room_by), .revision = plan.layout->model_revision()};
}

// Zeroes a slot, or leases anew if it is lost or outdated. If that fails, it is left empty.
void Renew(Slot& slot, const LeasePlan& plan, Deadline deadline) {
  PinTable& pins = plan.session->pins();
  const auto is_usable = [&pins](const Hold& part) {
    // A request can learn of a loss before the session's event arrives.
    return part->pins == &pins && part->reusable && pins.IsClean(part->info.id);
  };
  if (slot.revision != plan.layout->model_revision() ||
      !std::ranges::all_of(slot.parts, is_usable)) {
    slot = {};
    slot = LeaseSlot(plan, deadline, Deadline(Duration::zero()));
    return;
  }
  for (const Hold& part : slot.parts) {
    part->Zero();
  }
}

Slot AwaitFreeSlot(const RingState& ring, Deadline deadline) {
  // A copy, so that what some thread waits on is never destroyed, not even in a child.
  const std::shared_ptr<FreeSlots> free = ring.free;
  do {
    // A session is closed when it is replaced, and with its client, after which this throws.
    const std::stop_token closing = ring.model->keeper->session(deadline)->closing();
    std::unique_lock lock(free->mutex);
    if (free->returned.wait_until(lock, closing, deadline.time(),
                                  [&free] { return !free->slots.empty(); })) {
      Slot slot = std::move(free->slots.front());
      free->slots.pop_front();
      return slot;
    }
  } while (!deadline.passed());
  throw deadline.GaveUp(/*cancelled=*/false,
                        "with no slot of the ring free: requests are still using them, or their "
                        "results and views are still alive");
}

// The slot goes back to its ring with the last copy of the pointer.
std::shared_ptr<Slot> Lend(Slot slot, const RingState& from) {
  const auto bring_back = [ring = std::weak_ptr(from.free), origin = Origin()](Slot* lent) {
    const std::unique_ptr<Slot> returned(lent);
    const std::shared_ptr<FreeSlots> free = ring.lock();
    if (free && !origin.inherited()) {
      const std::scoped_lock lock(free->mutex);
      free->slots.push_back(std::move(*returned));
      free->returned.notify_one();
    }
  };
  return {new Slot(std::move(slot)), bring_back};
}

}  // namespace
}  // namespace internal

Ring Model::LeaseRing(std::size_t slots, const Layout& layout, Duration timeout,
                      Duration wait) const {
  if (slots == 0) {
    throw internal::Refusal(Reason::kInvalidRequest, "a ring needs at least one slot");
  }
  const internal::Deadline deadline(timeout);
  return StateOf(*this)->keeper->InSession(deadline, [&](const auto& session) {
    const internal::LeasePlan plan(StateOf(*this), session, layout, deadline);
    auto ring = std::make_shared<internal::RingState>(layout, plan);
    const internal::Deadline room_by(wait);
    while (ring->free->slots.size() < slots) {
      ring->free->slots.push_back(internal::LeaseSlot(plan, deadline, room_by));
    }
    return Ring(std::move(ring));
  });
}

Io Ring::Acquire(Duration timeout) const {
  internal::RingState& ring = *StateOf(*this);
  ring.origin.Check("ring");
  const internal::Deadline deadline(timeout);
  const auto loan = internal::Lend(internal::AwaitFreeSlot(ring, deadline), ring);
  return ring.model->keeper->InSession(deadline, [&](const auto& session) {
    // Until the next daemon answers, we cannot know whether the slot was lost.
    session->connection().AwaitAdmission(deadline, {});
    internal::LeasePlan plan = ring.PlanIn(session, deadline);
    internal::Renew(*loan, plan, deadline);
    std::vector<internal::Hold> holds;
    for (const internal::Hold& part : loan->parts) {
      holds.emplace_back(loan, part.get());
    }
    return Io(std::make_shared<internal::IoState>(std::move(plan), std::move(holds)));
  });
}

}  // namespace tensorlease
