// What makes the library safe across fork().
//
// A child has copies of its parent's objects but none of its threads, so their mutexes may stay
// locked for ever. Each object therefore records which process made it, and in any other process it
// neither locks nor sends. The few things that a child does need are guarded by ForkMutex.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <mutex>

namespace tensorlease::internal {

// It is held during every fork, so in the child it is unlocked and its data is consistent.
std::mutex& ForkMutex();

// How often this process and its ancestors have forked.
std::uint64_t ForkCount();

// Remembers the process in which it was made.
class Origin {
 public:
  Origin();

  bool inherited() const;
  // Throws in a forked child. `what` is the kind of object, for the message.
  void Check(const char* what) const;

 private:
  std::uint64_t generation_;
};

// While this exists, every forked child runs a function at once, with ForkMutex held.
class ForkHook {
 public:
  explicit ForkHook(std::function<void()> in_child);
  ForkHook(const ForkHook&) = delete;
  ForkHook& operator=(const ForkHook&) = delete;
  ~ForkHook();

 private:
  std::list<std::function<void()>>::iterator entry_;
};

// A file descriptor that no forked child keeps open.
class Descriptor {
 public:
  // Takes what `open` returns, and throws if that is -1.
  explicit Descriptor(const std::function<int()>& open);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int number() const { return number_; }

 private:
  void Close();

  int number_ = -1;
  ForkHook hook_;
};

}  // namespace tensorlease::internal
