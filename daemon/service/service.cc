#include "service/service.h"

#include <unistd.h>

#include <algorithm>
#include <functional>

#include "api/native/handlers.h"
#include "api/transport/session_anchor.h"
#include "api/triton/triton_api.h"
#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "memory/host_memory.h"
#include "service/metrics.h"

namespace tensorlease::daemon {

using namespace std::chrono_literals;

Service::Service(const Parts& parts)
    : loop_(parts.loop),
      live_config_(parts.config),
      config_(live_config_.Get()),
      prefix_(parts.prefix),
      started_(loop_.Now()),
      triton_(loop_, config_.upstream, parts.select_own_regions, parts.canary,
              [this] {
                broker_.UpstreamChanged();
                model_names_.Check();
              }),
      broker_({.scheduler = loop_,
               .upstream = triton_,
               .host_memory = parts.host_memory,
               .cuda_memory = parts.cuda_memory,
               .journal = parts.journal,
               .config = config_,
               .name_prefix = parts.run_prefix,
               .seed = RandomNumber(),
               .new_secret = RandomNumber,
               .open_clients_file = OpenClientsFile}),
      model_names_(loop_, config_, triton_),
      api_{.loop = loop_,
           .triton = triton_,
           .broker = broker_,
           .config = config_,
           .report = std::bind_front(&Service::Report, this)},
      router_(api_),
      server_(router_),
      supervisor_(loop_, [this] { return BriefReport(); }) {
  AddLeaseMethods(router_);
  AddModelMethods(router_);
  AddInferenceMethods(router_);
  AddRelayMethod(router_);
  ReviewRequests();
}

void Service::ReviewRequests() {
  broker_.ReviewRequests();
  next_review_ = loop_.After(1s, [this] { ReviewRequests(); });
}

void Service::Adopt(const SavedItems& items) {
  const std::vector<saved::Session> sessions = broker_.Adopt(items);
  if (!sessions.empty()) {
    Log(Severity::kInfo, "adopting {} sessions of the last daemon", sessions.size());
  }
  for (const saved::Session& session : sessions) {
    AnchorAdoptedSession(loop_, broker_, session, config_.resume_grace);
  }
}

Result<> Service::Listen(ListeningSocket main, ListeningSocket lane) {
  if (!config_.metrics.address.empty()) {
    auto metrics = ServeMetrics(loop_, config_.metrics.address, [this] { return BriefReport(); });
    RETURN_IF_ERROR(metrics);
    metrics_ = std::move(*metrics);
  }
  server_.Listen(std::move(main), std::move(lane));
  return {};
}

void Service::Reload() {
  supervisor_.Reloading();
  live_config_.Reload([this](const std::string& outcome) {
    broker_.Note(ValidUtf8(outcome));
    broker_.LimitsChanged();
    model_names_.Check();
    supervisor_.Ready();
  });
}

v1::GetStatusResponse Service::Report(const Caller& caller, bool brief) const {
  v1::GetStatusResponse status;
  status.set_version(TENSORLEASE_VERSION);
  status.set_pid(getpid());
  status.set_uptime_ms(Milliseconds(loop_.Now() - started_));
  status.set_region_prefix(prefix_);
  for (const std::string& warning : live_config_.Warnings()) {
    status.add_warnings(ValidUtf8(warning));
  }
  for (const std::string& warning : model_names_.Warnings()) {
    status.add_warnings(warning);
  }
  triton_.Report(status);
  status.mutable_counters()->set_copied_bytes(api_.copied_bytes);
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  broker_.Report(caller, status, brief, Milliseconds(std::chrono::duration_cast<Duration>(now)));
  return status;
}

v1::GetStatusResponse Service::BriefReport() const {
  return Report({.administrator = true}, /*brief=*/true);
}

void Service::AnnounceEnd(std::string_view purpose) {
  // Each later step is bounded, and together they take less than this.
  constexpr Duration kAfterDraining = 20s;
  supervisor_.Stopping(fmt::format("{}: requests in flight have {} to finish", purpose,
                                   FormatDuration(config_.shutdown_timeout)),
                       (2 * config_.shutdown_timeout) + kAfterDraining);
}

void Service::FinishRequests(TimePoint started_by) {
  const auto have_finished = [&] {
    return broker_.ModelsInUse(TimePoint::min(), started_by).empty();
  };
  if (!RunUntil(loop_, have_finished, config_.shutdown_timeout)) {
    Log(Severity::kWarning,
        "requests are still running after {}: Triton keeps their regions until the next start",
        FormatDuration(config_.shutdown_timeout));
    StopStreams(started_by);
  }
}

void Service::StopStreams(TimePoint started_by) {
  broker_.StopStreams(started_by);
  RunUntil(loop_, [&] { return !broker_.HasStreams(started_by); }, 4s);
}

// Holds new requests until those in flight have finished. If that takes long, it holds only the
// requests to the slow models, and serves the rest until the next try.
void Service::PauseRequests(TimePoint started_after) {
  constexpr Duration kLongestPause = 300ms;
  const TimePoint deadline = loop_.Now() + config_.shutdown_timeout;
  const auto have_finished = [&] {
    return broker_.ModelsInUse(started_after, TimePoint::max()).empty();
  };
  HeldCalls::Models slow_models;
  const auto only_quick_ones_run = [&] {
    HeldCalls::Models slow = broker_.ModelsInUse(started_after, loop_.Now() - kLongestPause);
    const bool none = slow.empty();
    slow.merge(slow_models);
    slow_models = std::move(slow);
    broker_.Held().HoldOnly(slow_models);
    return none;
  };
  while (loop_.Now() < deadline && RunUntil(loop_, only_quick_ones_run, deadline - loop_.Now())) {
    broker_.Held().HoldAll();
    if (RunUntil(loop_, have_finished, kLongestPause)) {
      return;
    }
  }
}

// If the pause ran out of time, requests to the models that are not slow have only just started.
void Service::FinishRecentRequests(TimePoint started_after) {
  constexpr Duration kRecent = 1s;
  const auto have_finished = [&] {
    const TimePoint from = std::max<TimePoint>(started_after, loop_.Now() - kRecent);
    return broker_.ModelsInUse(from, TimePoint::max()).empty();
  };
  RunUntil(loop_, have_finished, kRecent);
}

void Service::RefuseNewWork() {
  server_.StopListening();
  broker_.RefuseNewWork();
}

// The wait is for Triton to answer a few calls, and is bounded in case it hangs.
void Service::TakeCanaryBack() {
  triton_.Retire([this] { retired_ = true; });
  RunUntil(loop_, [this] { return retired_; }, 2s);
}

// Clients wait from the first refusal until the next daemon serves, so start refusing as late as
// possible.
void Service::PrepareHandOver() {
  AnnounceEnd("Handing over");
  const TimePoint signalled = loop_.Now();
  FinishRequests(signalled);
  PauseRequests(signalled + Duration(1));
  RefuseNewWork();
  FinishRecentRequests(signalled + Duration(1));
  StopStreams(TimePoint::max());
  broker_.EndGpuLeases();
  // Wait only briefly, since the next daemon finishes whatever is left.
  RunUntil(loop_, [this] { return !broker_.NeedsUpstream(); }, 200ms);
  broker_.SendNoMoreEnds();
  RunUntil(loop_, [this] { return !broker_.NeedsUpstreamToHandOver(); }, 3s);
  TakeCanaryBack();
  server_.Seal();
  // A client that does not read its answers is not waited for long.
  RunUntil(loop_, [this] { return loop_.Idle() && server_.IsFlushed(); }, 2s);
  broker_.SaveForNextDaemon();
}

void Service::Stop() {
  AnnounceEnd("Stopping");
  RefuseNewWork();
  FinishRequests(TimePoint::max());
  broker_.EndAllSessions();
  RunUntil(loop_, [this] { return !broker_.NeedsUpstream(); }, 3s);
  TakeCanaryBack();

  triton_.Close();
  broker_.Exit();
  // The last answers get a moment to go out.
  RunUntil(loop_, [this] { return !server_.HasCalls() && server_.IsFlushed(); }, 200ms);
  server_.Close();
  const auto all_closed = [this] {
    return retired_ && broker_.Idle() && triton_.Idle() && loop_.Idle();
  };
  Expect(RunUntil(loop_, all_closed, 60s), "with every call broken, nothing is left to wait for");
}

bool RunUntil(Loop& loop, Function<bool()> condition, Duration limit) {
  const TimePoint deadline = loop.Now() + limit;
  while (!condition()) {
    if (loop.Now() >= deadline) {
      return false;
    }
    const Timer pause = loop.After(std::chrono::milliseconds(2), [&loop] { loop.Stop(); });
    loop.Run();
  }
  return true;
}

}  // namespace tensorlease::daemon
