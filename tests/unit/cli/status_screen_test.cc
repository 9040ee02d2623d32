#include "cli/status_screen.h"

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include "cli/table.h"

namespace tensorlease::daemon {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

v1::GetStatusResponse Status(const std::string& text) {
  v1::GetStatusResponse status;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &status));
  return status;
}

TEST(StatusScreen, ShowsWhoHoldsWhat) {
  const v1::GetStatusResponse status = Status(R"(
    version: "1.2.3" pid: 99 uptime_ms: 7200000 counters { grpc_requests: 1 http_requests: 2 }
    upstream { address: "a:1" ready: true version: "2.68.0" http_address: "a:2" http_in_use: true }
    memory { name: "host" leased_bytes: 1024 waiting: 3 }
    memory { name: "GPU-3f2a5c1e-8d47" limit_bytes: 4194304 draining_bytes: 2097152 refused: 4 }
    sessions { id: 1 name: "cam" pid: 41 leases: 1 held_bytes: 1024 age_ms: 9000 idle_ms: 5000 }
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

SESSION  PID  USER        LEASES  HELD   IN FLIGHT  SEQUENCES  AGE  LAST CALL
#1 cam   41   root        1       1 KiB  0          0          9s   5s ago
#2       ?    4000000000  1       2 MiB  1          0          <1s  ended, draining

LEASE  SESSION  MEMORY        SIZE   STATE     REGISTRATION  PINS  AGE
7      #1 cam   host          1 KiB  leased    ready         0     8s   in place of a GPU: no IPC
8      #2       GPU-3f2a5c1e  2 MiB  draining  fencing       2     <1s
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
  const auto status = Status("upstream { ready: true } cuda_unavailable: 'no driver'");
  EXPECT_EQ(FindProblem(status), std::nullopt);
  EXPECT_THAT(FormatStatus(status), HasSubstr("\ngpu       no driver\n"));
}

TEST(Table, LinesUpWideEscapedAndOverlongCells) {
  const std::string overlong(100, 'x');
  Table table;
  table.AddRow({"模型", "1"});
  table.AddRow({"é\n", "2"});
  EXPECT_EQ(table.Format(), "模型   1\né\\x0a  2\n");
  table.AddRow({overlong, "3"});
  EXPECT_THAT(table.Format(), HasSubstr("模型" + std::string(62, ' ') + "1\n"));
  EXPECT_THAT(table.Format(), HasSubstr(overlong + "  3\n"));
}

}  // namespace
}  // namespace tensorlease::daemon
