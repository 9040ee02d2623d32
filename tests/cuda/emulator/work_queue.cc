#include "work_queue.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace cuda_emulator {
namespace {

bool WaitsFor(const Stream& later, const Stream& earlier) {
  if (later.id == earlier.id) {
    return true;
  }
  const bool both_block =
      later.kind != Stream::Kind::kNonBlocking && earlier.kind != Stream::Kind::kNonBlocking;
  return both_block && later.kind != earlier.kind;
}

}  // namespace

void WorkQueue::Add(Work work) {
  pending_.push_back(std::move(work));
}

void WorkQueue::Finish(const Stream& stream) {
  std::vector<Work> due;
  std::vector<Work> rest;
  for (Work& work : std::views::reverse(pending_)) {
    const auto waits = [&](const Work& later) { return WaitsFor(later.stream, work.stream); };
    const bool is_due = work.stream.id == stream.id || std::ranges::any_of(due, waits);
    (is_due ? due : rest).push_back(std::move(work));
  }
  std::ranges::reverse(rest);
  pending_ = std::move(rest);
  for (const Work& work : std::views::reverse(due)) {
    work.run();
  }
}

void WorkQueue::FinishAll() {
  for (const Work& work : std::exchange(pending_, {})) {
    work.run();
  }
}

bool WorkQueue::Touches(uint64_t allocation) const {
  return std::ranges::any_of(pending_, [&](const Work& work) {
    return std::ranges::count(work.allocations, allocation) != 0;
  });
}

}  // namespace cuda_emulator
