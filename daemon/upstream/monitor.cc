#include "upstream/monitor.h"

#include <algorithm>
#include <sstream>

#include "base/log.h"
#include "base/text.h"
#include "inference/inference.pb.h"
#include "upstream/diagnosis.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;

// Generous, since a probe queues behind every registration and its failure fails requests.
constexpr Duration kProbeDeadline = 5s;

std::pair<int, int> ParseRelease(const std::string& version) {
  std::pair<int, int> release;
  char dot = 0;
  std::istringstream(version) >> release.first >> dot >> release.second;
  return release;
}

}  // namespace

Monitor::Monitor(Scheduler& scheduler, GrpcClient& client, Registry& registry,
                 UpstreamConfig config, Canary& canary, Task on_change)
    : scheduler_(scheduler),
      client_(client),
      registry_(registry),
      config_(std::move(config)),
      canary_(canary),
      on_change_(std::move(on_change)),
      readiness_(scheduler, client),
      next_probe_(scheduler.After({}, [this] { Probe(); })) {}

void Monitor::Probe() {
  next_probe_.reset();
  client_.Call<inference::Verdict>(
      "ServerLive", inference::Empty(), {.deadline = kProbeDeadline},
      [this](const Reply<inference::Verdict>& live) {
        // A Triton that restricts this call has answered all the same.
        if (live ? live->holds() : IsRestricted(live.error())) {
          readiness_.IsStale()
              ? readiness_.Check(kProbeDeadline, [this](const Result<>&) { CheckCanary(); })
              : CheckCanary();
          return;
        }
        OnProbeFailed(ClassifyControl(
            live ? UpstreamFault{UpstreamFault::Kind::kUnavailable, "it says that it is not live"}
                 : live.error()));
      });
}

void Monitor::OnProbeFailed(const Error& cause) {
  if (!IsFailedHandshake(cause.upstream_message())) {
    speaks_http_.reset();
  } else if (!speaks_http_.has_value()) {
    scheduler_.Offload([address = config_.address] { return SpeaksHttp(address); },
                       [this, cause](bool speaks_http) {
                         speaks_http_ = speaks_http;
                         OnProbeFailed(cause);
                       });
    return;
  }
  MarkDown(cause);
  ProbeLater();
}

void Monitor::CheckCanary() {
  registry_.Has(canary_.RegionName(), v1::MEMORY_KIND_HOST, kProbeDeadline,
                [this](Result<bool> present) {
                  const bool unreachable =
                      !present && present.error().reason() == v1::REASON_UPSTREAM_UNAVAILABLE;
                  if (unreachable || (up_ && present == true)) {
                    ProbeLater();
                  } else {
                    Greet(present == true);
                  }
                });
}

void Monitor::Greet(bool has_canary) {
  client_.Call<inference::ServerMetadataResponse>(
      "ServerMetadata", inference::Empty(), {.deadline = kProbeDeadline},
      [this, has_canary](const Reply<inference::ServerMetadataResponse>& server) {
        NoteServer(server ? &*server : nullptr);
        if (up_) {
          OfferCanary(has_canary);
          return;
        }
        FindMissingHeader(client_, [this, has_canary](std::string problem) {
          header_problem_ = std::move(problem);
          OfferCanary(has_canary);
        });
      });
}

// `server` is null if it does not tell.
void Monitor::NoteServer(const inference::ServerMetadataResponse* server) {
  const auto lacks = [server](const char* extension) {
    return server != nullptr && std::ranges::count(server->extensions(), extension) == 0;
  };
  // Triton can be given another name, and no request works without this extension.
  const bool is_other = lacks("model_configuration") && server->name() != "triton";
  other_server_ = is_other ? Quoted(server->name()) : "";
  version_ = server != nullptr ? server->version() : "";
  release_ = is_other ? std::pair(0, 0) : ParseRelease(version_);
  extension_problem_.clear();
  if (is_other) {
    extension_problem_ = fmt::format(
        "the server at {} is {}, not Triton, and lacks Triton's {}. Give Triton's gRPC address to "
        "--upstream",
        config_.address, other_server_,
        lacks("system_shared_memory") ? "shared-memory extension"
                                      : "extension for models' configurations");
  } else if (lacks("system_shared_memory")) {
    extension_problem_ = fmt::format(
        "the server at {} lacks Triton's shared-memory extension. From 2.68 on, start Triton with "
        "--allow-client-shm=true{}",
        config_.address, kCopyAdvice);
  }
}

void Monitor::OfferCanary(bool has_canary) {
  if (!extension_problem_.empty()) {
    OnGreeted(Fail(v1::REASON_REGISTRATION_FAILED, "{}", extension_problem_));
    return;
  }
  if (has_canary) {
    OnGreeted({});
    return;
  }
  const Result<RegionAddress> address = canary_.Address();
  if (!address) {
    OnGreeted(Fail(address.error().reason(), "the daemon cannot make a page to offer Triton: {}",
                   address.error().message()));
    return;
  }
  registry_.Register(
      canary_.RegionName(), *address, [this, key = address->key](const Result<>& taken) {
        // Triton gives the same error for a file that was just deleted as for one that it cannot
        // see.
        const bool refused = !taken && taken.error().reason() == v1::REASON_REGISTRATION_FAILED;
        if (refused && canary_.Address().value_or(RegionAddress()).key != key) {
          ProbeLater();
        } else {
          OnGreeted(taken);
        }
      });
}

void Monitor::OnGreeted(const Result<>& canary) {
  if (!canary && canary.error().reason() == v1::REASON_UPSTREAM_UNAVAILABLE) {
    ProbeLater();
    return;
  }
  std::string problem = canary ? "" : canary.error().message();
  if (config_.copy_fallback && problem.ends_with(kCopyAdvice)) {
    problem.resize(problem.size() - kCopyAdvice.size());
  }
  const bool still_refusing = up_ && !canary && problem == canary_problem_;
  if (!still_refusing) {
    Log(Severity::kInfo, "{} at {} {}", ServerWithVersion(other_server_, version_), config_.address,
        up_ && canary_registered_ ? "has lost its regions" : "is up");
    up_ = true;
    outage_.reset();
    logged_causes_.clear();
    speaks_http_.reset();
    canary_registered_ = canary.has_value();
    canary_problem_ = problem;
    LogProblems();
    on_change_();
  }
  ProbeLater();
}

void Monitor::LogProblems() const {
  for (const std::string& problem : {TooOldWarning(), header_problem_}) {
    if (!problem.empty()) {
      Log(Severity::kWarning, "{}", problem);
    }
  }
  if (canary_registered_) {
    return;
  }
  if (MayCopy()) {
    Log(Severity::kInfo, "copying tensors to Triton: {}", canary_problem_);
  } else {
    Log(Severity::kWarning, "leases will be refused: {}", canary_problem_);
  }
}

void Monitor::MarkDown(const Error& cause) {
  const bool is_news = !outage_;
  up_ = false;
  canary_registered_ = false;
  readiness_.Forget();
  outage_ =
      MakeError(v1::REASON_UPSTREAM_UNAVAILABLE, "Triton at {} is unavailable: {}", config_.address,
                DiagnoseOutage(cause.upstream_message(), config_, speaks_http_ == true));
  // Log each new cause, since Triton may come back with other flags and need a different fix.
  constexpr size_t kMostCauses = 4;
  if (logged_causes_.size() < kMostCauses && logged_causes_.insert(outage_->message()).second) {
    Log(retired_ ? Severity::kDebug : Severity::kWarning, "{}", outage_->message());
    Log(Severity::kDebug, "in gRPC's words: {}", cause.upstream_message());
  }
  if (is_news) {
    on_change_();
    ProbeSoon();
  }
}

void Monitor::ProbeSoon() {
  // A little later, so that a burst of failures makes one probe.
  if (next_probe_ != nullptr && !std::exchange(hurried_, true)) {
    next_probe_ = scheduler_.After(10ms, [this] { Probe(); });
  }
}

void Monitor::ProbeLater() {
  hurried_ = false;
  if (retired_) {
    TakeCanaryBack();
  } else {
    next_probe_ = scheduler_.After(up_ ? 500ms : 100ms, [this] { Probe(); });
  }
}

void Monitor::Retire(Task done) {
  retired_ = true;
  on_retired_ = std::move(done);
  // A probe under way may be registering the canary.
  if (std::exchange(next_probe_, nullptr) != nullptr) {
    TakeCanaryBack();
  }
}

void Monitor::TakeCanaryBack() {
  if (!canary_problem_.empty()) {
    scheduler_.Soon([this] { on_retired_(); });
    return;
  }
  registry_.Unregister(canary_.RegionName(), v1::MEMORY_KIND_HOST,
                       [this](const Result<>&) { on_retired_(); });
}

std::string Monitor::TooOldWarning() const {
  if (release_.first == 0 || VersionIsAtLeast(2, 50)) {
    return {};
  }
  return fmt::format(
      "Triton {} is older than 2.50, so a request whose call broke can still write to its lease, "
      "or crash Triton. Upgrade Triton",
      version_);
}

void Monitor::Report(v1::UpstreamStatus& status) const {
  status.set_address(config_.address);
  status.set_ready(up_);
  status.set_version(version_);
  status.set_tls(config_.tls.enabled);
  status.set_other_server(other_server_);
  status.set_readiness_problem(up_ ? readiness_.Problem() : "");
  if (MayCopy()) {
    status.set_copying_reason(canary_problem_);
  }
  const bool memory_refused = !canary_problem_.empty() && !MayCopy();
  const std::string& refusal = memory_refused ? canary_problem_ : header_problem_;
  status.set_refusing(up_ && !refusal.empty());
  if (outage_) {
    status.set_problem(outage_->message());
  } else if (up_) {
    // Report this only once Triton is up, or it would read as the cause of an outage.
    status.set_problem(refusal.empty() ? TooOldWarning() : refusal);
  }
}

}  // namespace tensorlease::daemon
