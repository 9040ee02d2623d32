#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iterator>

#include "state/state_file.h"

namespace tensorlease::daemon {
namespace {

std::string Contents(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

saved::Item LeaseItem(uint64_t id) {
  saved::Item item;
  item.mutable_lease()->set_id(id);
  return item;
}

// Written by a real daemon that was then killed. It must open, whole, in every later one.
TEST(StateFormat, Version1Opens) {
  const SavedItems items = ParseState(Contents(SAMPLES "/format-1.state")).value();

  EXPECT_EQ(items.at("region prefix").region_prefix(), "tensorlease.sample.");
  EXPECT_EQ(items.at("session ids").session_ids_up_to(), 100);
  EXPECT_EQ(items.at("lease ids").lease_ids_up_to(), 100);
  const saved::Session& session = items.at(JournalKey(SessionId{1})).session();
  EXPECT_EQ(session.name(), "cam-lobby");
  EXPECT_EQ(session.token().size(), 32);
  EXPECT_FALSE(session.process_mark().empty());
  EXPECT_FALSE(items.contains(JournalKey(LeaseId{1}))) << "it was released";
  const saved::Lease& lease = items.at(JournalKey(LeaseId{2})).lease();
  EXPECT_EQ(lease.session_id(), 1);
  EXPECT_EQ(lease.byte_size(), 5000);
  EXPECT_TRUE(lease.file().starts_with("tensorlease.sample."));
  const saved::Sequence& sequence = items.lower_bound("sequence ")->second.sequence();
  EXPECT_EQ(sequence.owner().model(), "running_sum");
  EXPECT_EQ(sequence.id(), 7);
  EXPECT_TRUE(sequence.outline().sequence_end());
}

TEST(StateFormat, AKillAtAnyByteLeavesTheChangesBeforeIt) {
  std::string bytes = StateHeader();
  std::vector<size_t> ends;
  for (uint64_t id = 1; id <= 3; ++id) {
    const saved::Item item = LeaseItem(id);
    bytes += StateRecord(JournalKey(LeaseId{id}), &item);
    ends.push_back(bytes.size());
  }
  for (size_t size = StateHeader().size(); size <= bytes.size(); ++size) {
    const auto whole = std::ranges::upper_bound(ends, size) - ends.begin();
    EXPECT_EQ(ParseState(bytes.substr(0, size)).value().size(), whole) << "cut at " << size;
  }
}

TEST(StateFormat, AnyFlippedBitIsNoticed) {
  const std::string sample = Contents(SAMPLES "/format-1.state");
  ASSERT_TRUE(ParseState(sample));
  for (size_t bit = 0; bit < sample.size() * 8; ++bit) {
    std::string damaged = sample;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ (1 << (bit % 8)));
    ASSERT_FALSE(ParseState(damaged)) << "bit " << bit;
  }
}

TEST(StateFile, StaysSmallAndRightThroughManyChanges) {
  const std::string path = fmt::format("{}tensorlease-{}.state", testing::TempDir(), getpid());
  StateFile state(path, {});
  state.Put("kept", LeaseItem(1));
  for (uint64_t id = 2; id < 10'000; ++id) {
    state.Put(JournalKey(LeaseId{id}), LeaseItem(id));
    state.Erase(JournalKey(LeaseId{id}));
  }

  EXPECT_LT(std::filesystem::file_size(path), 50'000);
  const SavedItems items = StateFile::Load(path);
  EXPECT_EQ(items.size(), 1);
  EXPECT_EQ(items.at("kept").lease().id(), 1);
  state.Remove();
}

}  // namespace
}  // namespace tensorlease::daemon
