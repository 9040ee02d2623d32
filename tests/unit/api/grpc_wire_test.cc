#include <gtest/gtest.h>

#include "api/transport/grpc/wire.h"

namespace tensorlease::daemon {
namespace {

TEST(GrpcWire, TimeoutsComeInEveryUnit) {
  EXPECT_EQ(ParseTimeoutMicros("2500n"), 2);
  EXPECT_EQ(ParseTimeoutMicros("7u"), 7);
  EXPECT_EQ(ParseTimeoutMicros("7m"), 7'000);
  EXPECT_EQ(ParseTimeoutMicros("7S"), 7'000'000);
  EXPECT_EQ(ParseTimeoutMicros("2M"), 120'000'000);
  EXPECT_EQ(ParseTimeoutMicros("99999999H"), uint64_t{99'999'999} * 3'600'000'000);
  for (const char* malformed : {"", "S", "7", "7s", "-7S", "99999999999999999999H"}) {
    EXPECT_EQ(ParseTimeoutMicros(malformed), std::nullopt) << malformed;
  }
}

TEST(GrpcWire, AStatusHasOnlyWhatAHeaderMayHold) {
  EXPECT_EQ(TrailersFor(GrpcStatus{}), (Headers{{"grpc-status", "0"}}));
  EXPECT_EQ(TrailersFor(GrpcStatus{.code = 5, .text = " 5% é\r\nx "}),
            (Headers{{"grpc-status", "5"}, {"grpc-message", "%205%25 %C3%A9%0D%0Ax%20"}}));
}

TEST(GrpcWire, OnlyLegalHeadersOfTheClientsOwnAreSentOn) {
  EXPECT_EQ(ValueToSendOn("x-key_1.a", "a b"), "a b");
  EXPECT_EQ(ValueToSendOn("key-bin", "AP8"), std::string("\0\xff", 2));
  EXPECT_EQ(ValueToSendOn("key-bin", "AP8="), std::string("\0\xff", 2));
  for (const auto& [name, value] :
       Headers{{"", "a"}, {"Key", "a"}, {"key", "a\n"}, {"key-bin", "!"}, {"grpc-timeout", "1S"}}) {
    EXPECT_EQ(ValueToSendOn(name, value), std::nullopt) << name;
  }
}

}  // namespace
}  // namespace tensorlease::daemon
