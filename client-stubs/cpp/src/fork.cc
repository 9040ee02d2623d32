#include "fork.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <string>
#include <utility>

#include "messages.h"

namespace tensorlease::internal {
namespace {

struct Process {
  std::mutex mutex;
  std::list<std::function<void()>> hooks;
  std::atomic<std::uint64_t> forks = 0;
  // How many forks lie between this process and the first.
  std::atomic<std::uint64_t> generation = 0;
};

Process& ThisProcess();

void BeforeFork() {
  ThisProcess().mutex.lock();
  ++ThisProcess().forks;
}

void AfterForkInParent() {
  ThisProcess().mutex.unlock();
}

void AfterForkInChild() {
  Process& process = ThisProcess();
  ++process.generation;
  for (const auto& hook : process.hooks) {
    hook();
  }
  process.mutex.unlock();
}

Process& ThisProcess() {
  // Never destroyed, since a client with static storage may outlive any static of ours.
  static Process* const process = [] {
    pthread_atfork(BeforeFork, AfterForkInParent, AfterForkInChild);
    return new Process;
  }();
  return *process;
}

}  // namespace

std::mutex& ForkMutex() {
  return ThisProcess().mutex;
}

std::uint64_t ForkCount() {
  return ThisProcess().forks;
}

Origin::Origin() : generation_(ThisProcess().generation) {}

bool Origin::inherited() const {
  return generation_ != ThisProcess().generation;
}

void Origin::Check(const char* what) const {
  if (inherited()) {
    throw Refusal(Reason::kSessionUnknown,
                  std::string("this ") + what +
                      " belongs to the process that forked this one. Make a new one here: the "
                      "client and its models connect anew by themselves.");
  }
}

ForkHook::ForkHook(std::function<void()> in_child) {
  const std::scoped_lock lock(ForkMutex());
  entry_ = ThisProcess().hooks.insert(ThisProcess().hooks.end(), std::move(in_child));
}

ForkHook::~ForkHook() {
  const std::scoped_lock lock(ForkMutex());
  ThisProcess().hooks.erase(entry_);
}

Descriptor::Descriptor(const std::function<int()>& open) : hook_([this] { Close(); }) {
  const std::scoped_lock lock(ForkMutex());
  number_ = open();
  if (number_ < 0) {
    const std::string cause = ErrnoText(errno);
    throw Refusal(Reason::kLimitExceeded,
                  "cannot open a connection to the daemon: " + cause + ". Raise `ulimit -n`.");
  }
}

Descriptor::~Descriptor() {
  const std::scoped_lock lock(ForkMutex());
  Close();
}

void Descriptor::Close() {
  if (number_ >= 0) {
    close(std::exchange(number_, -1));
  }
}

}  // namespace tensorlease::internal
