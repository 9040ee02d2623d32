// What the cases share. cases.py runs each of them, and answers Ask.
#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>
#include <tensorlease/tensorlease.h>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace tensorlease::test {

using Ints = std::vector<int32_t>;

// For a wait that is meant to run out.
inline constexpr std::chrono::milliseconds kBriefly(30);
inline constexpr std::chrono::minutes kPatiently(2);
inline constexpr size_t kMiB = size_t{1} << 20U;

// Calls a method of cases.py's Servant: its name, and then its arguments.
std::string Ask(const std::vector<std::string>& words);
int64_t AskNumber(const std::vector<std::string>& words);

// Says whether the condition came true, under a deadline that only a failure reaches.
bool Eventually(const std::function<bool()>& condition);

// Says whether a lease is granted, or else refused for want of memory. The daemon waits only 250 ms
// for pools to make way, so a test that depends on that starts over after a refusal.
bool IsGranted(const std::function<void()>& lease);
// What `action` throws. If it throws nothing, the test fails.
Error Thrown(const std::function<void()>& action);

// Its shape is [N] unless one is given.
Tensor IntTensor(Ints values, Shape shape = {});
Tensors Input0(Ints values);
Ints Output0(const Result& result);

// Runs `body` in a forked child, which exits with 0 if all of its expectations held.
pid_t InChild(const std::function<void()>& body);
int ExitStatus(pid_t child);

// Holds the requests that carry its parameters inside a Python model, until it is opened.
class Gate {
 public:
  Gate();
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate();

  Parameters parameters() const { return {{"gate", path_.string()}}; }
  // Grows with each request that comes.
  std::uintmax_t arrivals() const { return std::filesystem::file_size(path_ / "arrivals"); }
  void AwaitArrival() const;
  void Open() const;
  // Has a request pass the gate and be given up there. `infer` must make it and await it.
  Error Abandon(const std::function<void(const InferOptions&)>& infer) const;

 private:
  std::filesystem::path path_;
};

// Keeps the daemon under SIGSTOP while it lives.
class Pause {
 public:
  Pause() { Ask({"pause_daemon"}); }
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;
  ~Pause() { Ask({"continue_daemon"}); }
};

class WithClient : public testing::Test {
 protected:
  Model Load(const std::string& name) const;

  Client client_ = Connect({.name = "test", .pool_idle = kForever});
};

}  // namespace tensorlease::test

namespace tensorlease {

inline void PrintTo(Reason reason, std::ostream* stream) {
  *stream << ToString(reason);
}

}  // namespace tensorlease

// Expects a statement to throw an Error with that reason, whose message holds that text.
#define EXPECT_ERROR(expected_reason, text, ...)                                 \
  do {                                                                           \
    const Error thrown = ::tensorlease::test::Thrown([&] { __VA_ARGS__; });      \
    EXPECT_EQ(thrown.reason(), Reason::expected_reason) << thrown.what();        \
    EXPECT_PRED_FORMAT2(testing::IsSubstring, text, std::string(thrown.what())); \
  } while (false)
