#include "service/service.h"

#include <unistd.h>

#include <functional>

#include "api/session_anchor.h"
#include "base/log.h"
#include "base/random.h"
#include "base/text.h"

namespace tensorlease::daemon {

using namespace std::chrono_literals;

Service::Service(const Parts& parts)
    : loop_(parts.loop),
      config_(parts.config),
      prefix_(parts.prefix),
      started_(loop_.Now()),
      triton_(loop_, config_.upstream, prefix_, parts.canary,
              [this] { broker_.UpstreamChanged(); }),
      broker_({.scheduler = loop_,
               .upstream = triton_,
               .host_memory = parts.host_memory,
               .cuda_memory = parts.cuda_memory,
               .journal = parts.journal,
               .config = config_,
               .name_prefix = parts.run_prefix,
               .seed = RandomNumber()}),
      handlers_(router_, loop_, broker_, std::bind_front(&Service::Report, this)),
      model_handlers_(router_, loop_, triton_),
      lane_(loop_, router_),
      grpc_(loop_, router_) {}

void Service::Adopt(const SavedItems& items) {
  const std::vector<saved::Session> sessions = broker_.Adopt(items);
  if (!sessions.empty()) {
    Log(Severity::kInfo, "adopting {} sessions of the last daemon", sessions.size());
  }
  for (const saved::Session& session : sessions) {
    AnchorAdoptedSession(loop_, broker_, session, config_.resume_grace);
  }
}

Result<> Service::Listen() {
  // The lane first: whoever sees the main socket may then use either.
  RETURN_IF_ERROR(Listen(config_.socket + ".lane", std::bind_front(&Lane::Adopt, &lane_)));
  return Listen(config_.socket, std::bind_front(&GrpcServer::Adopt, &grpc_));
}

Result<> Service::Listen(const std::string& path, Function<void(Fd, const Peer&)> adopt) {
  auto accepted = [this, adopt = std::move(adopt)](Fd socket) mutable {
    if (const Result<Peer> peer = IdentifyPeer(socket, config_.admin_group)) {
      adopt(std::move(socket), *peer);
    } else {
      Log(Severity::kWarning, "dropping a connection: {}", peer.error().message());
    }
  };
  return Listener::Open(loop_, path, std::move(accepted)).map([this](auto listener) {
    listeners_.push_back(std::move(listener));
  });
}

v1::GetStatusResponse Service::Report(const Caller& caller) const {
  v1::GetStatusResponse status;
  status.set_version(TENSORLEASE_VERSION);
  status.set_pid(getpid());
  status.set_uptime_ms(Milliseconds(loop_.Now() - started_));
  status.set_region_prefix(prefix_);
  triton_.Report(status);
  broker_.Report(caller, status);
  return status;
}

void Service::Drain() {
  listeners_.clear();
  broker_.RefuseNewWork();
  if (!RunUntil([this] { return !broker_.HasRequests(); }, config_.shutdown_timeout)) {
    Log(Severity::kWarning,
        "requests are still running after {}: Triton keeps their regions until the next start",
        FormatDuration(config_.shutdown_timeout));
  }
}

// Each wait is for Triton to answer a few calls, and is bounded in case it hangs.
void Service::TakeLeaveOfTriton() {
  RunUntil([this] { return !broker_.NeedsUpstream() && !triton_.AnyRegionLingers(); }, 3s);
  triton_.Retire([this] { retired_ = true; });
  RunUntil([this] { return retired_; }, 2s);
}

void Service::PrepareHandOver() {
  Drain();
  broker_.EndGpuLeases();
  TakeLeaveOfTriton();
  lane_.Seal();
  // A client that does not read its answers is not waited for long.
  RunUntil([this] { return loop_.Idle() && lane_.IsFlushed() && grpc_.IsFlushed(); }, 2s);
}

void Service::Stop() {
  Drain();
  broker_.EndAllSessions();
  TakeLeaveOfTriton();

  triton_.Close();
  broker_.Exit();
  lane_.Close();
  grpc_.Close();
  const auto all_closed = [this] {
    return retired_ && broker_.Idle() && triton_.Idle() && grpc_.IsClosed() && loop_.Idle();
  };
  Expect(RunUntil(all_closed, 60s), "with every call broken, nothing is left to wait for");
}

bool Service::RunUntil(Function<bool()> condition, Duration limit) {
  const TimePoint deadline = loop_.Now() + limit;
  while (!condition()) {
    if (loop_.Now() >= deadline) {
      return false;
    }
    const Timer pause = loop_.After(std::chrono::milliseconds(2), [this] { loop_.Stop(); });
    loop_.Run();
  }
  return true;
}

}  // namespace tensorlease::daemon
