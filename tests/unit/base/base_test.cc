#include <gtest/gtest.h>

#include <thread>

#include "base/lock_file.h"
#include "base/loop.h"
#include "base/text.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;

TEST(Text, OthersTextCannotDriveATerminal) {
  EXPECT_EQ(Printable("a\x1b[2J\nb"), R"(a\x1b[2J\x0ab)");
  EXPECT_EQ(Printable("caf\xc3\xa9 \xff"), "caf\xc3\xa9 \\xff");
  EXPECT_EQ(Printable("\xc2\x9b"), R"(\u009b)");
}

TEST(Text, AbridgingKeepsCharactersWhole) {
  EXPECT_EQ(Abridged("\xc3\xa9\xc3\xa9\xc3\xa9\xc3\xa9", 6), "\xc3\xa9...");
  EXPECT_EQ(Abridged("short", 5), "short");
}

TEST(Text, AmountsReadAsPeopleSayThem) {
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(uint64_t{3} << 29), "1.5 GiB");
  EXPECT_EQ(FormatBytes(UINT64_MAX), "16 EiB");
  EXPECT_EQ(FormatDuration(90s), "90s");
  EXPECT_EQ(FormatDuration(41min + 5s), "41m");
}

TEST(Loop, TimersFireInOrderUnlessDestroyed) {
  Loop loop;
  std::string fired;
  const TimePoint start = loop.Now();
  const Timer distant = loop.After(1h, [&] { fired += "distant "; });
  Timer dropped = loop.After(1ms, [&] { fired += "dropped "; });
  const Timer first = loop.After(2ms, [&] { fired += "first "; });
  const Timer last = loop.After(5ms, [&] { loop.Stop(); });
  dropped.reset();

  loop.Run();

  EXPECT_EQ(fired, "first ");
  EXPECT_GE(loop.Now() - start, 5ms);
}

TEST(Loop, WorkRunsElsewhereAndItsResultComesBack) {
  Loop loop;
  std::thread::id worker;
  std::thread::id receiver;
  loop.Offload([] { return std::this_thread::get_id(); },
               [&](std::thread::id id) {
                 worker = id;
                 receiver = std::this_thread::get_id();
                 loop.Stop();
               });

  loop.Run();

  EXPECT_NE(worker, std::this_thread::get_id());
  EXPECT_EQ(receiver, std::this_thread::get_id());
}

TEST(LockFile, HasOneHolderAtATime) {
  const std::string path = fmt::format("{}tensorlease-{}.lock", testing::TempDir(), getpid());
  {
    const Result<LockFile> held = LockFile::Take(path, "held");
    ASSERT_TRUE(held);
    EXPECT_EQ(LockFile::Take(path, "held").error().message(), "held");
  }
  EXPECT_NE(access(path.c_str(), F_OK), 0);
  EXPECT_TRUE(LockFile::Take(path, "held"));
}

}  // namespace
}  // namespace tensorlease::daemon
