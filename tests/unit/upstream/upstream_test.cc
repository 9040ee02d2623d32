// What the real Triton cannot be made to say in a test.
#include <gtest/gtest.h>

#include "upstream/classifier.h"
#include "upstream/http/wire.h"

namespace tensorlease::daemon {
namespace {

constexpr int kInternal = 13;
constexpr int kUnavailable = 14;

TEST(Classifier, ACallThatMayHaveBrokenHasNotSettled) {
  for (const auto& [code, text] : {std::pair(kUnavailable, "Socket closed"),
                                   std::pair(kInternal, "Received RST_STREAM with error code 2"),
                                   std::pair(1, "CANCELLED"), std::pair(2, "Stream removed")}) {
    const Error error = ClassifyInference(UpstreamFault::FromGrpc(code, text));
    EXPECT_EQ(error.reason(), v1::REASON_UPSTREAM_UNAVAILABLE) << text;
    EXPECT_EQ(error.outcome(), v1::OUTCOME_UNKNOWN) << text;
    EXPECT_FALSE(error.settled()) << text;
  }
}

TEST(Classifier, AClientsNameThatTritonQuotesIsNoOutage) {
  for (const std::string name :
       {"GOAWAY received", "Received RST_STREAM", "Stream removed", "Server not ready"}) {
    const auto fault =
        UpstreamFault::FromGrpc(kInternal, "Unable to open shared memory region: '" + name + "'");
    EXPECT_EQ(ClassifyControl(fault).reason(), v1::REASON_UPSTREAM_REJECTED) << name;
    EXPECT_TRUE(ClassifyInference(fault).settled()) << name;
  }
}

TEST(Classifier, AFullQueueIsNoOutage) {
  const std::string text = "[request id: 7] Exceeds maximum queue size";
  for (const UpstreamFault& fault :
       {UpstreamFault::FromGrpc(kUnavailable, text), UpstreamFault::FromHttp(503, text)}) {
    const Error error = ClassifyInference(fault);
    EXPECT_EQ(error.reason(), v1::REASON_OVERLOADED);
    EXPECT_EQ(error.outcome(), v1::OUTCOME_NOT_RUN);
    EXPECT_TRUE(error.settled());
  }
}

TEST(Classifier, AnEnsemblesReplyHasSettledWhateverItsStepsCode) {
  for (const auto& [text, reason] :
       {std::pair("in ensemble 'a', Exceeds maximum queue size", v1::REASON_OVERLOADED),
        std::pair("in ensemble 'a', in ensemble 'b', [request id: 7] Request timeout expired",
                  v1::REASON_OVERLOADED),
        std::pair("[request id: 7] in ensemble 'a', Request timeout expired",
                  v1::REASON_OVERLOADED),
        std::pair("in ensemble 'a', the database is away", v1::REASON_MODEL_FAILED)}) {
    for (const UpstreamFault& fault :
         {UpstreamFault::FromGrpc(kUnavailable, text), UpstreamFault::FromHttp(503, text)}) {
      const Error error = ClassifyInference(fault);
      EXPECT_EQ(error.reason(), reason) << text;
      EXPECT_NE(error.outcome(), v1::OUTCOME_NOT_RUN) << text;
      EXPECT_TRUE(error.settled()) << text;
    }
  }
}

TEST(Classifier, UnavailableIsTheModelsOnlyIfTheConnectionHeld) {
  const auto classify = [](const char* text, bool is_connected) {
    return ClassifyInference(UpstreamFault::FromGrpc(kUnavailable, text, is_connected));
  };
  EXPECT_EQ(classify("the database is away", true).reason(), v1::REASON_MODEL_FAILED);
  EXPECT_TRUE(classify("the database is away", true).settled());
  EXPECT_FALSE(classify("the database is away", false).settled());
  EXPECT_FALSE(classify("recvmsg:Connection reset by peer", true).settled());
}

TEST(Classifier, AModelThatQuotesARefusalStillRan) {
  const Error error = ClassifyInference(UpstreamFault::FromGrpc(
      kInternal, "Failed to process the request(s): Unable to find shared memory region: 'x'"));
  EXPECT_EQ(error.reason(), v1::REASON_MODEL_FAILED);
  EXPECT_EQ(error.outcome(), v1::OUTCOME_RAN);
}

TEST(Classifier, WordsThatAreNotUtf8StillReachTheClient) {
  const Error error = ClassifyInference(UpstreamFault::FromHttp(500, "bad \xff byte"));
  EXPECT_EQ(error.upstream_message(), R"(bad \xff byte)");
}

TEST(HttpWire, AMalformedReplyIsAnError) {
  const std::string output = R"({"model_name": "m", "model_version": "1", "outputs": [
      {"name": "o", "datatype": "UINT8", "shape": [4], "parameters": {"binary_data_size": 4}}]})";
  const auto decode = [](size_t json_length, const std::string& body) {
    return DecodeFromHttp({.status = 200, .json_length = json_length, .body = body}, {});
  };

  EXPECT_EQ(decode(output.size(), output + "four").value().outputs(0).data(), "four");
  EXPECT_EQ(decode(output.size(), output + "two").error().reason(), v1::REASON_INTERNAL);
  EXPECT_EQ(decode(output.size() + 9, output).error().reason(), v1::REASON_INTERNAL);
  EXPECT_EQ(decode(2, "[]").error().reason(), v1::REASON_INTERNAL);
}

}  // namespace
}  // namespace tensorlease::daemon
