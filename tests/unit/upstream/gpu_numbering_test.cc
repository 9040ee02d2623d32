#include "upstream/gpu_numbering.h"

#include <gtest/gtest.h>

namespace tensorlease::daemon {
namespace {

std::optional<int> TheirNumber(int our_number, const GpuVisibility& ours,
                               const GpuVisibility& theirs) {
  return TranslateGpuNumber("GPU-3f2a61c0-8b1d", our_number, ours, theirs);
}

TEST(GpuNumbering, AListOfUuidsSettlesItWhateverElseDiffers) {
  const GpuVisibility ours = {.order = "PCI_BUS_ID", .device_files = {"3"}};
  EXPECT_EQ(TheirNumber(0, ours, {.devices = "GPU-aa, GPU-3F2A"}), 1);
  EXPECT_EQ(TheirNumber(0, ours, {.devices = "MIG-3f2a61c0-8b1d"}), 0);
  EXPECT_EQ(TheirNumber(0, ours, {.devices = "GPU-aa"}), kUnseenGpu);
  EXPECT_EQ(TheirNumber(0, ours, {.devices = ""}), kUnseenGpu);
}

TEST(GpuNumbering, NumbersAreFollowedThroughBothLists) {
  EXPECT_EQ(TheirNumber(2, {}, {}), 2);
  EXPECT_EQ(TheirNumber(2, {}, {.devices = "2,0"}), 0);
  EXPECT_EQ(TheirNumber(0, {.devices = "3,1"}, {}), 3);
  EXPECT_EQ(TheirNumber(1, {.devices = "3,1"}, {.devices = "0,2,1"}), 2);
  EXPECT_EQ(TheirNumber(1, {}, {.devices = "0"}), kUnseenGpu);
  EXPECT_EQ(TheirNumber(1, {}, {.devices = "-1"}), kUnseenGpu);
}

TEST(GpuNumbering, NothingIsConcludedWhereTheTwoCountDifferently) {
  EXPECT_EQ(TheirNumber(0, {}, {.order = "PCI_BUS_ID"}), std::nullopt);
  EXPECT_EQ(TheirNumber(1, {.device_files = {"0", "1"}}, {.device_files = {"1"}}), std::nullopt);
  EXPECT_EQ(TheirNumber(0, {.devices = "GPU-3f2a"}, {}), std::nullopt);
  EXPECT_EQ(TheirNumber(0, {}, {.devices = "GPU-aa,1"}), std::nullopt);
}

}  // namespace
}  // namespace tensorlease::daemon
