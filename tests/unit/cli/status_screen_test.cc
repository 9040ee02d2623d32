#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include "cli/status_report.h"
#include "cli/terminal.h"

namespace tensorlease::daemon {
namespace {

using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

v1::GetStatusResponse Status(const std::string& text) {
  v1::GetStatusResponse status;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &status));
  return status;
}

TEST(StatusScreen, ShowsWhoHoldsWhat) {
  const v1::GetStatusResponse status = Status(R"(
    version: "1.2.3" pid: 99 uptime_ms: 7200000 counters { grpc_requests: 1 http_requests: 2 }
    session_count: 2 lease_count: 2
    upstream { address: "a:1" ready: true version: "2.68.0" http_address: "a:2" http_in_use: true }
    memory { name: "host" leased_bytes: 1024 waiting: 3 }
    memory { name: "GPU-3f2a5c1e-8d47" limit_bytes: 4194304 draining_bytes: 2097152 refused: 4 }
    models { traffic { total { refused: 3 } } }
    models { name: "detector" traffic { total { answered: 897 timed_out: 2 cancelled: 1 }
             requests_per_second: 310.2 in_flight: 1 oldest_ms: 3000 }
             daemon_time { p50_us: 21 p99_us: 80 } upstream_time { p50_us: 3000 p99_us: 12000 } }
    sessions { id: 1 name: "cam" pid: 41 leases: 1 held_bytes: 1024 age_ms: 9000 idle_ms: 5000
               unit: "cam.service" traffic { total { timed_out: 2 } requests_per_second: 2.5
                                             last_failure { age_ms: 6000 message: "late" } } }
    sessions { id: 2 uid: 4000000000 ended: true leases: 1 held_bytes: 2097152 in_flight: 1 }
    leases { id: 7 session_id: 1 state: "leased" registration: "ready" memory: "host"
             byte_size: 1024 age_ms: 8000 fallback_reason: "no IPC" }
    leases { id: 8 session_id: 2 state: "draining" registration: "fencing"
             memory: "GPU-3f2a5c1e-8d47" byte_size: 2097152 pins: 2 }
  )");
  EXPECT_EQ(FormatStatus(status), R"(HEALTHY   2 sessions, 2 leases, 2 MiB held
upstream  ready  a:1  Triton 2.68.0  1 of 2 regions registered
http      in use  a:2
daemon    1.2.3  pid 99  up 2h
requests  1 over gRPC, 2 over HTTP, 0 on streams, 0 shed

MEMORY             LIMIT  LEASED  DRAINING  WAITING  REFUSED
host               none   1 KiB   0         3        0
GPU-3f2a5c1e-8d47  4 MiB  0       2 MiB     0        4

MODEL     REQUESTS  FAILED  RATE   IN FLIGHT  DAEMON P50 / P99  TRITON P50 / P99
detector  900       2       310/s  1 (3s)     21us / 80us       3ms / 12ms        2 timed out, 1 cancelled
(others)  3         3       0/s    0          -                 -                 3 refused

SESSION  PID  USER        UNIT         LEASES  HELD   RATE   FAILED  IN FLIGHT  SEQUENCES  AGE  LAST CALL        LAST ERROR
#2       ?    4000000000  -            1       2 MiB  0/s    0       1          0          <1s  ended, draining
#1 cam   41   root        cam.service  1       1 KiB  2.5/s  2       0          0          9s   5s ago           6s ago: late

LEASE  SESSION  MEMORY        SIZE   STATE     REGISTRATION  PINS  AGE
8      #2       GPU-3f2a5c1e  2 MiB  draining  fencing       2     <1s
7      #1 cam   host          1 KiB  leased    ready         0     8s   in place of a GPU: no IPC
)");
}

TEST(StatusScreen, ShowsASessionThatItsClientHasYetToResume) {
  EXPECT_THAT(FormatStatus(Status("sessions { id: 1 awaiting_resume: true }")),
              HasSubstr("  awaiting resume\n"));
}

TEST(StatusScreen, AnyProblemOfTheUpstreamIsTheVerdict) {
  EXPECT_THAT(FormatStatus(Status("upstream { address: 'a:1' }")),
              StartsWith("DEGRADED  Triton at a:1 is not ready\n"));
  EXPECT_THAT(FormatStatus(Status("upstream { ready: true problem: 'no\\nmemory' }")),
              StartsWith("DEGRADED  no\\x0amemory\n"));
  EXPECT_THAT(FormatStatus(Status("upstream { ready: true http_problem: 'refused' }")),
              StartsWith("DEGRADED  inference goes over gRPC, not HTTP: refused\n"));
}

TEST(StatusScreen, AHostWithoutGpusIsHealthyAndSaysWhyItHasNone) {
  const auto status =
      Status("upstream { ready: true } cuda_unavailable: 'no driver' cuda_asked_for: true");
  EXPECT_EQ(FindProblem(status), std::nullopt);
  EXPECT_THAT(FormatStatus(status), HasSubstr("\ngpu       no driver\n"));
}

// 1000 bytes of host memory, of which 900 are held, and a refusal with these fields.
v1::GetStatusResponse Crowded(const std::string& refusal) {
  return Status(R"(
    upstream { ready: true } session_count: 2
    sessions { id: 1 name: "gate" pid: 11 uid: 5 }
    sessions { id: 2 name: "dock" pid: 12 uid: 5 idle_ms: 2460000 }
    leases { id: 7 session_id: 1 memory: "host" byte_size: 100 }
    leases { id: 8 session_id: 2 memory: "host" byte_size: 800 }
    events { text: "dock did this" session_id: 2 pid: 12 uid: 5 }
    events { text: "yard exited" session_id: 3 pid: 13 uid: 6 }
    events { text: "Triton is back" }
    memory { name: "host" limit_bytes: 1000 leased_bytes: 900
             last_refusal { session_id: 1 session_name: "gate" )" +
                refusal + "}}");
}

TEST(StatusVerdict, AFullPoolIsBlamedOnItsLargestHolder) {
  auto status = Crowded("byte_size: 200");
  EXPECT_EQ(FindProblem(status),
            "host memory is full: #2 dock has held 800 B idle for 41m, and #1 gate is being "
            "refused. Raise limits.total.memory, or run `tensorlease revoke --session 2`");
  status.mutable_sessions(1)->set_ended(true);
  EXPECT_EQ(FindProblem(status),
            "host memory is full: #2 dock has ended, but Triton still uses its 800 B, and #1 gate "
            "is being refused. Raise limits.total.memory");
  status.mutable_sessions()->RemoveLast();
  status.mutable_leases()->RemoveLast();
  EXPECT_THAT(FormatStatus(status), HasSubstr("is full: other users hold 800 B, and #1 gate is"));
  EXPECT_THAT(FormatStatus(status), HasSubstr("sees the 1 session of other users"));
}

TEST(StatusVerdict, ARefusalThatIsOldOrWouldNowFitOrNeverCouldIsNoProblem) {
  EXPECT_EQ(FindProblem(Crowded("byte_size: 200 age_ms: 61000")), std::nullopt);
  EXPECT_EQ(FindProblem(Crowded("byte_size: 100")), std::nullopt);
  EXPECT_EQ(FindProblem(Crowded("byte_size: 1001")), std::nullopt);
}

TEST(StatusVerdict, CopyingAndWarningsAreShownButHealthy) {
  EXPECT_THAT(FormatStatus(Status(R"(
    upstream { ready: true address: "a:1" tls: true copying_reason: "it is far" }
    counters { copied_bytes: 2048 } warnings: "too small")")),
              StartsWith(R"(HEALTHY   0 sessions, 0 leases, 0 B held, copying
warning   too small
upstream  ready  a:1  TLS
copying   2 KiB so far, because it is far
)"));
}

TEST(StatusVerdict, AFailingModelNamesAFewOfItsClients) {
  std::string text = R"(upstream { ready: true }
    models { name: "m" traffic { failing: true recent { answered: 90 shed: 10 }
                                 last_failure { reason: REASON_OVERLOADED } } }
    models { name: "n" traffic { failing: true } })";
  for (int id = 1; id <= 5; ++id) {
    text += "sessions { traffic { last_failure { model: 'm' } } id: " + std::to_string(id) + "}";
  }
  EXPECT_EQ(FindProblem(Status(text)),
            "model 'm' is failing for #1, #2, #3 and 2 more: 10 of the last 100 requests failed, "
            "the latest with OVERLOADED. Give the model more instances, less work or a longer "
            "queue. The tables mark 1 more");
}

TEST(StatusFilter, KeepsTheLeasesAndEventsOfWhatItPicks) {
  const auto texts = [](const SessionFilter& filter) {
    const auto picked = filter.Apply(Crowded(""));
    std::string text;
    for (const auto& lease : picked.leases()) {
      text += std::to_string(lease.id()) + ";";
    }
    for (const auto& event : picked.events()) {
      text += event.text() + ";";
    }
    return text;
  };
  EXPECT_EQ(texts({.sessions = {"dock"}}), "8;dock did this;");
  EXPECT_EQ(texts({.sessions = {"#1", "3"}}), "7;yard exited;");
  EXPECT_EQ(texts({.pids = {13}}), "yard exited;");
  EXPECT_EQ(texts({.pids = {11, 13}, .uids = {5}}), "7;");
  EXPECT_EQ(texts({.uids = {0}}), "");
}

TEST(StatusScreen, ALongTableKeepsItsLargestAndItsUnusualRows) {
  auto status = Status("leases { id: 777 state: 'draining' }");
  for (int size = 1; size <= 30; ++size) {
    v1::LeaseStatus& lease = *status.add_leases();
    lease.set_state("leased");
    lease.set_byte_size(size);
  }
  EXPECT_THAT(FormatStatus(status),
              AllOf(HasSubstr("\n777 "), HasSubstr(" 12 B "), Not(HasSubstr(" 11 B ")),
                    HasSubstr("... and 11 more, which --all shows\n")));
  EXPECT_THAT(FormatStatus(status, {.all_rows = true}),
              AllOf(HasSubstr(" 1 B "), Not(HasSubstr("more"))));
}

TEST(Table, LinesUpWideEscapedAndOverlongCells) {
  const std::string overlong(100, 'x');
  std::vector<Cells> rows = {{"模型", "1"}, {"é\n", "2"}};
  EXPECT_EQ(FormatTable(rows), "模型   1\né\\x0a  2\n");
  rows.push_back({overlong, "3"});
  EXPECT_THAT(FormatTable(rows), HasSubstr("模型" + std::string(62, ' ') + "1\n"));
  EXPECT_THAT(FormatTable(rows), HasSubstr(overlong + "  3\n"));
}

}  // namespace
}  // namespace tensorlease::daemon
