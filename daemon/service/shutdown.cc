#include "service/shutdown.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;

// Waits for the requests that started in this period. Returns false if the limit passes first.
bool AwaitRequests(ApiContext& api, TimePoint from, TimePoint to, Duration limit) {
  return RunUntil(api.loop, [&] { return api.broker.ModelsInUse(from, to).empty(); }, limit);
}

void StopStreams(ApiContext& api, TimePoint started_by) {
  api.broker.StopStreams(started_by);
  RunUntil(api.loop, [&] { return !api.broker.HasStreams(started_by); }, 4s);
}

void FinishRequests(ApiContext& api, TimePoint started_by) {
  if (!AwaitRequests(api, TimePoint::min(), started_by, api.config.shutdown_timeout)) {
    Log(Severity::kWarning,
        "requests are still running after {}: Triton keeps their regions until the next start",
        FormatDuration(api.config.shutdown_timeout));
    StopStreams(api, started_by);
  }
}

// Holds new requests until those in flight have finished. If that takes long, it holds only the
// requests to the slow models, and serves the rest until the next try.
void PauseRequests(ApiContext& api, TimePoint started_after) {
  constexpr Duration kLongestPause = 300ms;
  const TimePoint deadline = api.loop.Now() + api.config.shutdown_timeout;
  HeldCalls::Models slow_models;
  const auto only_quick_ones_run = [&] {
    HeldCalls::Models slow = api.broker.ModelsInUse(started_after, api.loop.Now() - kLongestPause);
    const bool none = slow.empty();
    slow.merge(slow_models);
    slow_models = std::move(slow);
    api.broker.Held().HoldOnly(slow_models);
    return none;
  };
  while (api.loop.Now() < deadline &&
         RunUntil(api.loop, only_quick_ones_run, deadline - api.loop.Now())) {
    api.broker.Held().HoldAll();
    if (AwaitRequests(api, started_after, TimePoint::max(), kLongestPause)) {
      return;
    }
  }
}

// If the pause ran out of time, requests to the models that are not slow have only just started.
void FinishRecentRequests(ApiContext& api, TimePoint started_after) {
  constexpr Duration kRecent = 1s;
  const auto have_finished = [&] {
    const TimePoint from = std::max<TimePoint>(started_after, api.loop.Now() - kRecent);
    return api.broker.ModelsInUse(from, TimePoint::max()).empty();
  };
  RunUntil(api.loop, have_finished, kRecent);
}

// Triton keeps a region's memory until it is unregistered, so that gets whatever time is left. A
// Triton that is down gets only the first seconds, since it may never come back.
void AwaitUnregistration(ApiContext& api, TimePoint deadline) {
  RunUntil(api.loop, [&] { return !api.broker.NeedsUpstream(); }, 3s);
  const auto is_over = [&] { return !api.broker.NeedsUpstream() || !api.triton.Available(); };
  if (!RunUntil(api.loop, is_over, deadline - api.loop.Now()) && !api.broker.HasRequests()) {
    Log(Severity::kWarning,
        "Triton has not let go of every region and sequence in time. Raise shutdown_timeout");
  }
}

// The wait is for Triton to answer a few calls, and is bounded in case it hangs. So `retired` may
// be set later.
void TakeCanaryBack(ApiContext& api, bool& retired) {
  api.triton.Retire([&retired] { retired = true; });
  RunUntil(api.loop, [&] { return retired; }, 2s);
}

}  // namespace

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

void StopServing(ApiContext& api, Server& server) {
  Loop& loop = api.loop;
  Broker& broker = api.broker;
  const TimePoint deadline = loop.Now() + api.config.shutdown_timeout;
  server.StopListening();
  broker.RefuseNewWork();
  FinishRequests(api, TimePoint::max());
  broker.EndAllSessions();
  AwaitUnregistration(api, deadline);
  bool retired = false;
  TakeCanaryBack(api, retired);

  api.triton.Close();
  broker.Exit();
  // The last answers get a moment to go out.
  RunUntil(loop, [&] { return !server.HasCalls() && server.IsFlushed(); }, 200ms);
  server.Close();
  const auto all_closed = [&] {
    return retired && broker.Idle() && api.triton.Idle() && loop.Idle();
  };
  Expect(RunUntil(loop, all_closed, 60s), "with every call broken, nothing is left to wait for");
}

// Clients wait from the first refusal until the next daemon serves, so start refusing as late as
// possible.
void PrepareHandOver(ApiContext& api, Server& server) {
  Loop& loop = api.loop;
  Broker& broker = api.broker;
  const TimePoint signalled = loop.Now();
  FinishRequests(api, signalled);
  PauseRequests(api, signalled + Duration(1));
  server.StopListening();
  broker.RefuseNewWork();
  FinishRecentRequests(api, signalled + Duration(1));
  StopStreams(api, TimePoint::max());
  broker.EndGpuLeases();
  // Wait only briefly, since the next daemon finishes whatever is left.
  RunUntil(loop, [&] { return !broker.NeedsUpstream(); }, 200ms);
  broker.SendNoMoreEnds();
  RunUntil(loop, [&] { return !broker.NeedsUpstreamToHandOver(); }, 3s);
  bool retired = false;
  TakeCanaryBack(api, retired);
  server.Seal();
  // A client that does not read its answers is not waited for long.
  RunUntil(loop, [&] { return loop.Idle() && server.IsFlushed(); }, 2s);
  broker.SaveForNextDaemon();
}

}  // namespace tensorlease::daemon
