#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <chrono>
#include <initializer_list>
#include <string>
#include <utility>

#include "config/config_file.h"
#include "config/keys.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

template <typename Expected>
using Cases = std::initializer_list<std::pair<std::string, Expected>>;

template <typename T>
void ExpectReads(Result<T> (*parse)(std::string_view), Cases<std::type_identity_t<T>> cases) {
  for (const auto& [text, expected] : cases) {
    const Result<T> result = parse(text);
    ASSERT_TRUE(result) << text << ": " << result.error().message();
    EXPECT_EQ(*result, expected) << text;
  }
}

template <typename T>
void ExpectRefuses(Result<T> (*parse)(std::string_view), Cases<std::string> cases) {
  for (const auto& [text, cause] : cases) {
    const Result<T> result = parse(text);
    ASSERT_FALSE(result) << text;
    EXPECT_THAT(result.error().message(), HasSubstr(cause)) << text;
  }
}

// What `check-config` would print.
Result<std::string> Effective(std::string_view text) {
  return ParseConfig(text, "a.yaml").map(FormatConfig);
}

// With a BOM, as Windows saves it.
std::string Utf16(const std::u16string& text, std::endian order) {
  std::string bytes;
  for (const char16_t unit : u'\ufeff' + text) {
    const auto high = static_cast<char>(unit >> 8);
    const auto low = static_cast<char>(unit);
    bytes += order == std::endian::big ? std::string{high, low} : std::string{low, high};
  }
  return bytes;
}

constexpr uint64_t kMiB = 1 << 20;
constexpr const char* kGpu = "GPU-3f2a5c1e-8d47-4b90-a6f3-0c9e71d2b584";

TEST(Values, SizesAreReadAsPeopleWriteThem) {
  ExpectReads(ParseSize, {{"0", 0},
                          {"4096", 4096},
                          {"4096 B", 4096},
                          {"4096 bytes", 4096},
                          {"010", 10},
                          {"2k", 2048},
                          {"2kB", 2000},
                          {"1.5 GB", 1'500'000'000},
                          {"512MiB", 512 * kMiB},
                          {"512 mib", 512 * kMiB},
                          {"512Mi", 512 * kMiB},
                          {"2G", 2048 * kMiB},
                          {"1.5GiB", 1536 * kMiB},
                          {".5M", kMiB / 2},
                          {"0.1GB", 100'000'000},
                          {"0.1", 1},
                          {"9223372036854775807", INT64_MAX}});
  ExpectRefuses(ParseSize, {{"", "like 512MiB"},
                            {"-1", "negative"},
                            {"1,5G", "comma"},
                            {"1.024.000", "not a size"},
                            {"1G 512M", "not a size"},
                            {"2GiBs", "in B, KiB, MiB, GiB"},
                            {"G", "not a size"},
                            {"1e3", "not a size"},
                            {"50%", "not a size"},
                            {"9223372036854775808", "too large"},
                            {"inf", "not a size"},
                            {"nan", "not a size"},
                            {"4_096", "not a size"},
                            {std::string(6000, '9'), "not a size"}});
}

TEST(Values, PercentagesAreOfHostMemoryAlone) {
  const auto of_a_thousand = +[](std::string_view text) { return ParsePercentage(text, 1000); };
  ExpectReads(of_a_thousand, {{"0%", 0}, {"50%", 500}, {"12.5 %", 125}, {"100%", 1000}});
  ExpectRefuses(of_a_thousand, {{"101%", "from 0% to 100%"},
                                {"-5%", "negative"},
                                {"12,5%", "comma"},
                                {"%", "not a percentage"},
                                {"nan%", "not a percentage"},
                                {"5G%", "not a percentage"}});
  EXPECT_GT(ParseHostMemory("100%").value(), ParseHostMemory("50%").value());
  ExpectRefuses(Effective, {{"cuda: {limit: 50%}", "only host memory"},
                            {"limits: {total: {gpu_memory: 50%}}", "only host memory"}});
}

TEST(Values, TimesAreReadAsPeopleWriteThem) {
  ExpectReads(ParseDuration, {{"0", 0s},
                              {"10", 10s},
                              {"0.25", 250ms},
                              {"250ms", 250ms},
                              {"5 Microseconds", 5us},
                              {"5µs", 5us},
                              {"5 usec", 5us},
                              {"5msec", 5ms},
                              {"30 secs", 30s},
                              {"2 hrs 5min", 125min},
                              {"1 millisecond", 1ms},
                              {"0.1us", 1us},
                              {"1.5 days", 36h},
                              {"1.5 S", 1500ms},
                              {"1m30s", 90s},
                              {"1d12h", 36h},
                              {"1 hour 2 minutes", 62min}});
  ExpectRefuses(ParseDuration, {{"soon", "like 250ms"},
                                {"1m30", "not a time"},
                                {"-5s", "negative"},
                                {"", "not a time"},
                                {"1 5s", "not a time"},
                                {"1h1d", "not a time"},
                                {"1d-2h", "not a time"},
                                {"3 weeks", "in us, ms, s, m, h or d"},
                                {"inf", "too large"},
                                {"99999d", "too large"}});
}

TEST(Values, ExactFormsReadBackTheSame) {
  for (const uint64_t bytes : {uint64_t{0}, uint64_t{1025}, 1536 * kMiB, uint64_t{3'000'000}}) {
    EXPECT_EQ(ParseSize(ExactSize(bytes)).value(), bytes);
  }
  EXPECT_EQ(ExactSize(1536 * kMiB), "1.5GiB");
  for (const Duration time : {0us, 1001us, 90'000'001us, Duration(3650 * 24h) + 1us}) {
    EXPECT_EQ(ParseDuration(ExactDuration(time)).value(), time);
  }
  EXPECT_EQ(ExactDuration(90s), "1m30s");
}

TEST(Values, AddressesComeOutInOneForm) {
  ExpectReads(ParseGrpcAddress, {{"triton:9001", "triton:9001"},
                                 {"triton", "triton:8001"},
                                 {"9001", "localhost:9001"},
                                 {":9001", "localhost:9001"},
                                 {"grpc://10.0.0.2:9001", "10.0.0.2:9001"},
                                 {"HTTP://triton:9001/", "triton:9001"},
                                 {"dns:///triton:9001", "triton:9001"},
                                 {"[::1]", "[::1]:8001"},
                                 {"[::1]:9001", "[::1]:9001"},
                                 {"unix:///run/t.sock", "unix:/run/t.sock"},
                                 {"unix:t.sock", "unix:t.sock"},
                                 {"/run/t.sock", "unix:/run/t.sock"}});
  ExpectReads(ParseHttpAddress, {{"", ""}, {"http://triton/", "triton:8000"}});
  ExpectReads(ParseMetricsAddress, {{"", ""},
                                    {"off", ""},
                                    {"true", "localhost:9464"},
                                    {"9100", "localhost:9100"},
                                    {"0.0.0.0", "0.0.0.0:9464"},
                                    {"http://[::1]:9100/metrics", "[::1]:9100"}});
  ExpectReads(ParseSocketPath, {{"unix:///run/a b.sock", "/run/a b.sock"}, {"a.sock", "a.sock"}});
}

TEST(Values, BadAddressesNameTheCause) {
  ExpectRefuses(ParseGrpcAddress, {{"", "not an address"},
                                   {"triton:", "not an address"},
                                   {"triton:0", "not an address"},
                                   {"triton:65536", "up to 65535"},
                                   {"::1:8001", "[::1]:8001"},
                                   {"triton:8001/v2", "not an address"},
                                   {"grcp://triton", "Did you mean 'grpc'?"},
                                   {"unix:", "not the path"}});
  ExpectRefuses(ParseHttpAddress,
                {{"unix:/a", "only on TCP"}, {"https://a", "TLS"}, {"grpc://a", "scheme 'grpc'"}});
  ExpectRefuses(ParseSocketPath, {{"/run/", "not the path"},
                                  {"tcp://a:1", "not the path"},
                                  {std::string(103, 'a'), "can have 102"}});
}

TEST(Values, UsersAndGroupsGoByNameOrNumber) {
  ExpectReads(ParseUser, {{"root", 0}, {"4000000000", 4'000'000'000}});
  ExpectReads(ParseGroup, {{"root", 0}, {"012", 12}});
  ExpectRefuses(ParseUser, {{"no such", "no user 'no such'"}, {"4294967295", "whole number"}});
  ExpectRefuses(ParseGroup, {{"-1", "no group '-1'"}, {"ROOT", "Did you mean 'root'?"}});
  EXPECT_EQ(UserName(0), "root");
  EXPECT_EQ(UserName(4'000'000'000), "4000000000");
}

TEST(File, EveryKeyReachesItsMember) {
  const Config config = ParseConfig(R"(
socket: unix:///tmp/a.sock
instance: left
admin_group: 44
log_level: WARN
shutdown_timeout: 250ms
upstream: {address: "grpc://triton", http_address: 9000, user: root}
cuda:
  limit: 2G
  devices:
    3F2A5C1E-8D47-4B90-A6F3-0C9E71D2B584: {limit: 0, upstream_ordinal: "1"}
models:
  a: &shared {max_in_flight: 3, max_queued: '0', end_abandoned_sequences: no}
  b: *shared
  c:
)",
                                    "a.yaml")
                            .value();
  EXPECT_EQ(config.socket, "/tmp/a.sock");
  EXPECT_EQ(config.instance, "left");
  EXPECT_EQ(config.admin_group, 44U);
  EXPECT_EQ(config.log_level, "warning");
  EXPECT_EQ(config.shutdown_timeout, 250ms);
  EXPECT_EQ(config.upstream.address, "triton:8001");
  EXPECT_EQ(config.upstream.http_address, "localhost:9000");
  EXPECT_EQ(config.upstream.user, 0U);
  EXPECT_EQ(config.cuda.limit, 2048 * kMiB);
  EXPECT_EQ(config.cuda.devices.at(kGpu).limit, 0U);
  EXPECT_EQ(config.cuda.devices.at(kGpu).upstream_ordinal, 1);
  EXPECT_EQ(config.models.at("b").max_in_flight, 3U);
  EXPECT_EQ(config.models.at("b").max_queued, 0U);
  EXPECT_FALSE(config.models.at("b").end_abandoned_sequences);
  EXPECT_EQ(config.models.at("c").max_queued, ModelConfig().max_queued);
  ExpectReads(Effective, {{FormatConfig(config), FormatConfig(config)}});
}

TEST(File, LimitsReachTheirScopesAndUsersGoByUid) {
  const Config config = ParseConfig(R"(
resume_grace: 2m
limits:
  total: {memory: 2G, gpu_memory: 0, leases: 1, requests: 2, sessions: ''}
  per_user: {sessions: 3}
  per_session: {leases: 0}
  users: {root: {memory: 1M}, 007: {sessions: 4}}
  sessions: {"cam: 1": {requests: 5}}
)",
                                    "a.yaml")
                            .value();
  const LimitsConfig& limits = config.limits;
  EXPECT_EQ(config.resume_grace, 2min);
  EXPECT_EQ(limits.total.memory, 2048 * kMiB);
  EXPECT_EQ(limits.total.gpu_memory, 0U);
  EXPECT_EQ(limits.total.leases, 1U);
  EXPECT_EQ(limits.total.requests, 2U);
  EXPECT_EQ(limits.total.sessions, LimitsConfig().total.sessions);
  EXPECT_EQ(limits.per_user.sessions, 3U);
  EXPECT_EQ(limits.per_user.memory, std::nullopt);
  EXPECT_EQ(limits.per_session.leases, 0U);
  EXPECT_EQ(limits.users.at("0").memory, kMiB);
  EXPECT_EQ(limits.users.at("7").sessions, 4U);
  EXPECT_EQ(limits.sessions.at("cam: 1").requests, 5U);
  ExpectReads(Effective, {{FormatConfig(config), FormatConfig(config)}});
  ExpectRefuses(Effective, {{"limits: {per_session: {sessions: 1}}", "unknown key 'sessions'"},
                            {"limits: {sessions: {a: {sessions: 1}}}", "unknown key 'sessions'"},
                            {"limits: {memory: 1G}", "indented under 'limits.total'"},
                            {"limits: {users: {no such: }}", "no user 'no such'"},
                            {"limits: {users: {root: , 0: }}", "'0' is given twice"},
                            {"limits: {total: {leases: -1}}", "limits.total.leases: '-1'"}});
}

TEST(File, TheKeysOfAServiceReachTheirMembers) {
  const Config config = ParseConfig(R"(
socket_group: root
on_sigterm: Hand-Over
busy_poll: 50us
upstream:
  address: GRPCS://triton
  copy_fallback: yes
  tls: {enabled: false, server_name: triton.test}
  headers: {Authorization: " Bearer a:b ", x-team: {value: 007, file: ""}}
triton_api: {unlink_files: on}
metrics: {address: 9100}
)",
                                    "a.yaml")
                            .value();
  EXPECT_EQ(config.socket_group, 0U);
  EXPECT_EQ(config.on_sigterm, OnSigterm::kHandOver);
  EXPECT_EQ(config.busy_poll, 50us);
  EXPECT_EQ(config.upstream.address, "triton:8001");
  EXPECT_TRUE(config.upstream.copy_fallback);
  EXPECT_TRUE(config.upstream.tls.enabled);
  EXPECT_EQ(config.upstream.tls.server_name, "triton.test");
  EXPECT_EQ(config.upstream.headers.at("authorization").value, "Bearer a:b");
  EXPECT_EQ(config.upstream.headers.at("x-team").value, "007");
  EXPECT_TRUE(config.triton_api.unlink_files);
  EXPECT_EQ(config.metrics.address, "localhost:9100");
  ExpectRefuses(Effective, {{FormatConfig(config), "in place of a secret"},
                            {"on_sigterm: hand_ove", "Did you mean 'hand_over'?"},
                            {"metrics: {address: /run/m}", "only TCP"},
                            {"upstream: {tls: {server_name: 'a:1'}}", "not a host's name"}});
}

TEST(File, MistakenHeadersAreRefusedWithoutQuotingTheirSecrets) {
  const Cases<std::string> cases = {{"key:sesame", "with a space after the colon"},
                                    {"{key: 'value:sesame'}", "with a space after the colon"},
                                    {"{key:sesame: }", "a header's name"},
                                    {"{key sesame}", "a header's name"},
                                    {"{key: {sesame}}", "unknown key"},
                                    {"[key: sesame]", "not a list"},
                                    {"{key: }", "a 'value' or a 'file'"},
                                    {"{key: {value: sesame, file: /dev/null}}", "not both"},
                                    {"{key: {file: /dev/null}}", "not a regular file"},
                                    {R"({key: "sesame\r\nhost: b"})", "one line"},
                                    {"{key: sesame é}", "printable ASCII"},
                                    {"{Key: sesame, key: sesame}", "given twice"},
                                    {"{Content-Length: sesame}", "has a meaning"},
                                    {"{grpc-timeout: sesame}", "has a meaning"}};
  for (const auto& [headers, cause] : cases) {
    const Result<std::string> result = Effective("upstream:\n  headers: " + headers);
    ASSERT_FALSE(result) << headers;
    EXPECT_THAT(result.error().message(), HasSubstr("a.yaml:2: upstream.headers")) << headers;
    EXPECT_THAT(result.error().message(), HasSubstr(cause)) << headers;
    EXPECT_THAT(result.error().message(), testing::Not(HasSubstr("sesame")));
  }
}

TEST(Changes, AreTheKeysThatWereSetAlteredOrRemoved) {
  const auto parsed = [](const char* text) { return ParseConfig(text, "a.yaml").value(); };
  const Config before = parsed(R"({shutdown_timeout: 60, admin_group: 1, cuda: {limit: 1G},
                                   upstream: {headers: {key: a}}})");
  const Config after = parsed(R"({shutdown_timeout: 1m, limits: {users: {7: {leases: 1}}},
                                  cuda: {limit: 2G}, upstream: {headers: {key: b}}})");
  EXPECT_THAT(ChangedKeys(before, after),
              testing::ElementsAre("admin_group", "cuda.limit", "limits.users.7.leases",
                                   "upstream.headers.key.value"));
  EXPECT_THAT(ChangedKeys(after, after), testing::IsEmpty());
}

TEST(File, OddModelNamesSurvivePrinting) {
  Config config;
  for (const char* name : {"null", "~", "a: b", "#1", "007", "模型", " padded "}) {
    config.models[name] = {};
  }
  EXPECT_EQ(FormatConfig(ParseConfig(FormatConfig(config), "a.yaml").value()),
            FormatConfig(config));
}

TEST(File, EmptyFilesSectionsAndValuesGiveTheDefaults) {
  const std::string defaults = FormatConfig({});
  ExpectReads(Effective, {{"", defaults},
                          {"\ufeff", defaults},
                          {"# nothing\n\n", defaults},
                          {"---\n...\n", defaults},
                          {"{}", defaults},
                          {"upstream:\ncuda: {}\nmodels: ''\nlog_level:\nsocket: null", defaults},
                          {"admin_group: ''", defaults}});
}

TEST(File, ReadsTheSameHoweverItWasSaved) {
  const std::string clean = FormatConfig({.upstream = {.user = 7}});
  ExpectReads(Effective,
              {{"\ufeffupstream:\r\n  user: 7\r\n", clean},
               {"# note\rupstream:\r  user: 7\r", clean},
               {"# caf\xe9\nupstream:\n    user: \" 7 \"  # note\n", clean},
               {"---\nupstream:\n  user:\t7\n---\n", clean},
               {R"({"upstream": {"user": 7}})", clean},
               {Utf16(u"# \u0416\r\nupstream:\r\n  user: 7\r\n", std::endian::little), clean},
               {Utf16(u"upstream:\r\n  user: 7\r\n", std::endian::big), clean}});
}

TEST(File, MistakenKeysGiveFileLineAndTheRightSpelling) {
  ExpectRefuses(
      Effective,
      {{"\nsokcet: /a", "a.yaml:2: unknown key 'sokcet'. Did you mean 'socket'?"},
       {"Log-Level: info", "Did you mean 'log_level'?"},
       {"upstream:\r\n  adress: a", "a.yaml:2: upstream: unknown key 'adress'. Did you mean"},
       {"upstream:\n  zzz: a", "The choices are: address, http_address, user, "},
       {"upstream:\naddress: a", "a.yaml:2: unknown key 'address'. Write 'address' indented"},
       {"upstream:\n\u00a0\u00a0user: 7", "a.yaml:2: unknown key '\\u00a0\\u00a0user'"},
       {"upstream.user: 7", "Write 'user' indented under 'upstream'."},
       {"cuda:\n  socket: /a", "Write 'socket' without indentation."},
       {"max_queued: 1", "Write 'max_queued' indented under 'models.NAME'."},
       {"models:\n  max_queued: 1", "a.yaml:2: models.max_queued: expected lines of 'key: value'"},
       {"cuda:\n  devices:\n    0: {}", "a.yaml:3: cuda.devices: '0' is not a GPU's UUID"},
       {"instance: a\n\ninstance: b", "a.yaml:3: 'instance' is given twice, here and on line 1"},
       {fmt::format("cuda:\n devices:\n  {}:\n  {}:", kGpu, kGpu + 4), "a.yaml:4: cuda.devices: "},
       {"\"\\e[2J\": 1", "unknown key '\\x1b[2J'"}});
}

TEST(File, BadValuesGiveFileLineAndKey) {
  ExpectRefuses(
      Effective,
      {{"\n\nlog_level: degub", "a.yaml:3: log_level: 'degub' is not a log level. Did you mean"},
       {"instance: a/b", "a.yaml:1: instance: 'a/b' cannot name an instance"},
       {"models:\n  m:\n    max_in_flight: 0", "a.yaml:3: models.m.max_in_flight: '0' is not a"},
       {"models: {m: {max_queued: 1.5}}", "'1.5' is not a whole number"},
       {"models: {m: {end_abandoned_sequences: ture}}", "Did you mean 'true'?"},
       {"log_level: “info”", "'“info”' is not a log level"},
       {"upstream:\n  user: 7\u200b", "a.yaml:2: upstream.user: this host has no user '7\\u200b'"},
       {"socket: [a]", "expected one value, not a list"},
       {"socket:\n  instance: a", "expected one value, not keys"},
       {"models:\n  - m:", "a.yaml:1: models: expected lines of 'key: value', not a list"}});
}

TEST(File, BrokenYamlIsRefusedAndNeverHalfRead) {
  ExpectRefuses(Effective,
                {{"log_level=info", "a.yaml:1: expected lines of 'key: value'"},
                 {"upstream:\n\tuser: 7", "a.yaml:2: not valid YAML"},
                 {"upstream:\n\tuser: 7", "spaces, not tabs"},
                 {"```yaml\ninstance: a\n```", "a.yaml:1: not valid YAML"},
                 {"socket: \"/a\ninstance: b\n", "not valid YAML"},
                 {Utf16(u"socket: '/a\r\ninstance: b\r\n", std::endian::little), "not valid YAML"},
                 {"{instance: a},", "a.yaml:1: not valid YAML: stray punctuation"},
                 {"instance: a\n---\ninstance: b", "a.yaml:3: a second YAML document"},
                 {"instance: a\n\x04socket: /b", "a.yaml:2: found the control"},
                 {"&a {upstream: *a}", "unknown key 'upstream'"},
                 {std::string(5000, '['), "not valid YAML"},
                 {std::string(2 * kMiB, '#'), "not a configuration file"}});
}

}  // namespace
}  // namespace tensorlease::daemon
