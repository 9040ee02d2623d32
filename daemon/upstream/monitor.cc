#include "upstream/monitor.h"

#include "base/log.h"
#include "base/text.h"
#include "upstream/endpoint.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;
using inference::Empty;
using inference::Verdict;

// Generous, since a probe queues behind every registration and its failure fails requests.
constexpr Duration kProbeDeadline = 5s;

}  // namespace

Monitor::Monitor(Triton& triton)
    : triton_(triton), next_probe_(triton.loop.After({}, [this] { Probe(); })) {}

void Monitor::Probe() {
  next_probe_.reset();
  triton_.grpc.Call<Verdict>("ServerLive", Empty(), kProbeDeadline, [this](const auto& live) {
    // A Triton that restricts this call has answered all the same.
    if (live ? !live->holds() : !IsRestricted(live.error())) {
      OnProbeFailed(live ? "it says that it is not live" : live.error().upstream_message());
    } else if (triton_.loop.Now() >= readiness_stale_at_) {
      CheckReadiness(kProbeDeadline, [this](const Result<>&) { CheckCanary(); });
    } else {
      CheckCanary();
    }
  });
}

void Monitor::OnProbeFailed(const std::string& cause) {
  if (!IsFailedHandshake(cause)) {
    speaks_http_.reset();
  } else if (!speaks_http_.has_value()) {
    triton_.loop.Offload(std::bind_front(SpeaksHttp, triton_.config.address),
                         [this, cause](bool speaks_http) {
                           speaks_http_ = speaks_http;
                           OnProbeFailed(cause);
                         });
    return;
  }
  MarkDown(cause);
  EndProbe();
}

void Monitor::CheckCanary() {
  auto on_reply = [this](const Result<bool>& present) {
    if (IsOutage(present) || (up_ && present == true)) {
      EndProbe();
    } else {
      Greet(present == true);
    }
  };
  triton_.registry.Has(triton_.canary.RegionName(), v1::MEMORY_KIND_HOST, kProbeDeadline, on_reply);
}

void Monitor::Greet(bool has_canary) {
  using Metadata = inference::ServerMetadataResponse;
  auto on_reply = [this, has_canary](const Result<Metadata>& metadata) {
    server_ = metadata ? DescribeServer(*metadata, triton_.config.address) : ServerFacts();
    if (up_) {
      OfferCanary(has_canary);
      return;
    }
    FindMissingHeader(triton_.grpc, [this, has_canary](std::string problem) {
      header_problem_ = std::move(problem);
      OfferCanary(has_canary);
    });
  };
  triton_.grpc.Call<Metadata>("ServerMetadata", Empty(), kProbeDeadline, on_reply);
}

void Monitor::OfferCanary(bool has_canary) {
  if (has_canary || !server_.extensions) {
    OnGreeted(server_.extensions);
    return;
  }
  const Result<RegionAddress> address = triton_.canary.Address();
  if (!address) {
    OnGreeted(Fail(address.error().reason(), "the daemon cannot make a page to offer Triton: {}",
                   address.error().message()));
    return;
  }
  auto on_reply = [this, key = address->key](const Result<>& taken) {
    // Triton gives the same error for a file that was just deleted as for one that it cannot see.
    if (IsOutage(taken) ||
        (!taken && triton_.canary.Address().value_or(RegionAddress()).key != key)) {
      EndProbe();
    } else {
      OnGreeted(taken);
    }
  };
  triton_.registry.Register(triton_.canary.RegionName(), *address, std::move(on_reply));
}

void Monitor::OnGreeted(const Result<>& canary) {
  std::string problem = canary ? "" : canary.error().message();
  if (triton_.config.copy_fallback && problem.ends_with(kCopyAdvice)) {
    problem.resize(problem.size() - kCopyAdvice.size());
  }
  const bool still_refusing = up_ && !canary && problem == canary_problem_;
  if (still_refusing) {
    EndProbe();
    return;
  }
  Log(Severity::kInfo, "{} at {} {}", ServerWithVersion(server_.other_name, server_.version),
      triton_.config.address, CanaryRegistered() ? "has lost its regions" : "is up");
  for (const std::string& warning : {server_.too_old, header_problem_}) {
    if (!warning.empty()) {
      Log(Severity::kWarning, "{}", warning);
    }
  }
  if (!canary && MayCopy()) {
    Log(Severity::kInfo, "copying tensors to Triton: {}", problem);
  } else if (!canary) {
    Log(Severity::kWarning, "leases will be refused: {}", problem);
  }
  up_ = true;
  outage_.reset();
  logged_causes_.clear();
  speaks_http_.reset();
  canary_problem_ = problem;
  triton_.OnChange();
  EndProbe();
}

void Monitor::EndProbe() {
  hurried_ = false;
  if (on_retired_ == nullptr) {
    next_probe_ = triton_.loop.After(up_ ? 500ms : 100ms, [this] { Probe(); });
  } else if (CanaryRefused()) {
    triton_.loop.Soon([this] { on_retired_(); });
  } else {
    triton_.registry.Unregister(triton_.canary.RegionName(), v1::MEMORY_KIND_HOST,
                                [this](const Result<>&) { on_retired_(); });
  }
}

void Monitor::ProbeSoon() {
  // A little later, so that a burst of failures makes one probe.
  if (next_probe_ != nullptr && !std::exchange(hurried_, true)) {
    next_probe_ = triton_.loop.After(10ms, [this] { Probe(); });
  }
}

void Monitor::Retire(Task done) {
  on_retired_ = std::move(done);
  // A probe under way may be registering the canary.
  if (std::exchange(next_probe_, nullptr) != nullptr) {
    EndProbe();
  }
}

void Monitor::MarkDown(const std::string& cause) {
  const bool is_news = !outage_;
  up_ = false;
  readiness_problem_.clear();
  readiness_stale_at_ = TimePoint::min();
  outage_ = MakeError(v1::REASON_UPSTREAM_UNAVAILABLE, "Triton at {} is unavailable: {}",
                      triton_.config.address,
                      DiagnoseOutage(cause, triton_.config.tls.enabled, speaks_http_ == true));
  // Log each new cause, since Triton may come back with other flags and need a different fix.
  constexpr size_t kMostCauses = 4;
  if (logged_causes_.size() < kMostCauses && logged_causes_.insert(outage_->message()).second) {
    Log(on_retired_ ? Severity::kDebug : Severity::kWarning, "{}", outage_->message());
    Log(Severity::kDebug, "in gRPC's words: {}", cause);
  }
  if (is_news) {
    triton_.OnChange();
    ProbeSoon();
  }
}

void Monitor::CheckReadiness(Duration deadline, Done<> done) {
  readiness_stale_at_ = triton_.loop.Now() + 5s;
  auto on_reply = [this, deadline, done = std::move(done)](const Result<Verdict>& ready) mutable {
    if (ready && !ready->holds()) {
      ExplainReadiness(deadline, std::move(done));
    } else if (!ready && !IsRestricted(ready.error())) {
      done(Forward(ready));
    } else {
      if (!std::exchange(readiness_problem_, "").empty()) {
        Log(Severity::kInfo, "Triton says that it is ready");
      }
      done({});
    }
  };
  triton_.grpc.Call<Verdict>("ServerReady", Empty(), deadline, std::move(on_reply));
}

void Monitor::ExplainReadiness(Duration deadline, Done<> done) {
  // For its index Triton reads the whole repository, which may be far away.
  if (!readiness_problem_.empty() && triton_.loop.Now() < readiness_explained_at_ + 30s) {
    done(Fail(v1::REASON_MODEL_UNAVAILABLE, "{}", readiness_problem_));
    return;
  }
  using Index = inference::RepositoryIndexResponse;
  auto on_reply = [this, done = std::move(done)](const Result<Index>& index) mutable {
    const std::string problem = DiagnoseNotReady(index.value_or(Index()));
    if (std::exchange(readiness_problem_, problem) != problem) {
      Log(Severity::kWarning, "{}", problem);
    }
    readiness_explained_at_ = triton_.loop.Now();
    done(Fail(v1::REASON_MODEL_UNAVAILABLE, "{}", problem));
  };
  triton_.grpc.Call<Index>("RepositoryIndex", Empty(), deadline, std::move(on_reply));
}

bool Monitor::MayCopy() const {
  return triton_.config.copy_fallback && server_.other_name.empty();
}

void Monitor::Report(v1::UpstreamStatus& status) const {
  status.set_address(triton_.config.address);
  status.set_ready(up_);
  status.set_version(server_.version);
  status.set_tls(triton_.config.tls.enabled);
  status.set_other_server(server_.other_name);
  status.set_copying_reason(MayCopy() ? canary_problem_ : "");
  if (outage_) {
    status.set_problem(outage_->message());
  } else if (up_) {
    // Report these only once Triton is up, or they would read as the cause of an outage.
    const std::string& refusal = CanaryRefused() && !MayCopy() ? canary_problem_ : header_problem_;
    status.set_refusing(!refusal.empty());
    status.set_problem(refusal.empty() ? server_.too_old : refusal);
    status.set_readiness_problem(readiness_problem_);
  }
}

}  // namespace tensorlease::daemon
