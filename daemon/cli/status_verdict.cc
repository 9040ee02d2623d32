#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/request_counts.h"
#include "base/result.h"
#include "cli/status_report.h"

namespace tensorlease::daemon {
namespace {

using Status = v1::GetStatusResponse;

constexpr uint64_t kLatelyMs = 60'000;

// Whether a lease was refused lately, for want of room that others still hold.
bool IsFull(const v1::MemoryStatus& memory) {
  const v1::Refusal& refusal = memory.last_refusal();
  if (!memory.has_last_refusal() || refusal.age_ms() > kLatelyMs || BytesInUse(memory) == 0) {
    return false;
  }
  const uint64_t limit = memory.limit_bytes();
  return limit == 0 ||
         (refusal.byte_size() <= limit && BytesInUse(memory) > limit - refusal.byte_size());
}

struct Holder {
  // Null for the sessions that the caller may not see.
  const v1::SessionStatus* session = nullptr;
  uint64_t bytes = 0;
};

Holder LargestHolder(const Status& status, const v1::MemoryStatus& memory) {
  std::map<uint64_t, uint64_t> held;
  uint64_t unseen = BytesInUse(memory);
  for (const v1::LeaseStatus& lease : status.leases()) {
    if (lease.memory() == memory.name() && !lease.borrowed()) {
      held[lease.session_id()] += lease.byte_size();
      unseen -= std::min(unseen, lease.byte_size());
    }
  }
  const bool sees_all = status.session_count() <= static_cast<uint64_t>(status.sessions_size());
  Holder largest{.bytes = sees_all ? 0 : unseen};
  for (const v1::SessionStatus& session : status.sessions()) {
    if (held[session.id()] > largest.bytes) {
      largest = {.session = &session, .bytes = held[session.id()]};
    }
  }
  return largest;
}

std::string DescribeHolder(const Holder& holder) {
  constexpr uint64_t kIdleMs = 10'000;
  const std::string size = FormatBytes(holder.bytes);
  if (holder.session == nullptr) {
    return fmt::format("other users hold {}", size);
  }
  const v1::SessionStatus& session = *holder.session;
  const std::string label = SessionLabel(session.id(), session.name());
  if (session.ended()) {
    return fmt::format("{} has ended, but Triton still uses its {}", label, size);
  }
  if (session.in_flight() == 0 && session.idle_ms() >= kIdleMs) {
    return fmt::format("{} has held {} idle for {}", label, size, Age(session.idle_ms()));
  }
  return fmt::format("{} holds {}", label, size);
}

std::string DescribeRefused(const v1::Refusal& refusal, const Holder& holder) {
  if (refusal.session_id() == 0) {
    return "another user is being refused";
  }
  if (holder.session != nullptr && holder.session->id() == refusal.session_id()) {
    return "is being refused more";
  }
  return SessionLabel(refusal.session_id(), refusal.session_name()) + " is being refused";
}

std::string ExplainFull(const Status& status, const v1::MemoryStatus& memory) {
  const bool on_host = memory.name() == "host";
  const Holder holder = LargestHolder(status, memory);
  std::string text = fmt::format(
      "{} is full: {}, and {}", on_host ? "host memory" : ShortMemoryName(memory.name()),
      DescribeHolder(holder), DescribeRefused(memory.last_refusal(), holder));
  if (memory.limit_bytes() == 0) {
    text += ". Free some of that memory";
  } else {
    text += on_host ? ". Raise limits.total.memory" : ". Raise cuda.limit";
  }
  if (holder.session != nullptr && !holder.session->ended()) {
    text += fmt::format(", or run `tensorlease revoke --session {}`", holder.session->id());
  }
  return text;
}

// By session.
using Sufferers = std::map<uint64_t, std::string>;

// " for #3 cam, #4 dock, #5 gate and 2 more", or nothing.
std::string ForWhom(const Sufferers& sufferers) {
  constexpr size_t kMostNamed = 3;
  std::vector<std::string> labels;
  for (const auto& [id, name] : sufferers) {
    if (labels.size() < kMostNamed) {
      labels.push_back(SessionLabel(id, Abridged(name, 64)));
    }
  }
  const size_t rest = sufferers.size() - labels.size();
  return fmt::format("{}{}{}", labels.empty() ? "" : " for ", fmt::join(labels, ", "),
                     rest > 0 ? fmt::format(" and {} more", rest) : "");
}

// Empty if it belongs to another user, and so is hidden.
const std::string& FailingName(const v1::ModelStatus& model) {
  return model.name().empty() ? model.traffic().last_failure().model() : model.name();
}

std::string ModelCalled(const std::string& name) {
  return name.empty() ? "an unknown model" : "model " + Quoted(name);
}

const char* AdviceFor(v1::Reason reason) {
  switch (reason) {
    case v1::REASON_TIMEOUT:
      return "Give the model more instances or less work, or its callers a longer timeout";
    case v1::REASON_OVERLOADED:
      return "Give the model more instances, less work or a longer queue";
    case v1::REASON_MODEL_FAILED:
    case v1::REASON_UPSTREAM_UNAVAILABLE:
      return "Read Triton's log";
    case v1::REASON_MODEL_UNAVAILABLE:
      return "Load the model, or correct its name: `tensorlease models` lists them";
    case v1::REASON_QUOTA_EXCEEDED:
      return "Raise that limit, or send less at once";
    default:
      return "Correct the callers' requests: `tensorlease models NAME` shows what a model takes";
  }
}

std::string ExplainFailing(const std::string& model, const v1::Traffic& traffic,
                           const Sufferers& sufferers) {
  const uint64_t failed = CountFailures(traffic.recent());
  const std::string share =
      traffic.failed_in_a_row() >= failed
          ? fmt::format("the last {} failed", Count(traffic.failed_in_a_row(), "request"))
          : fmt::format("{} of the last {} failed", failed,
                        Count(CountAll(traffic.recent()), "request"));
  const v1::FailedRequest& last = traffic.last_failure();
  return fmt::format("{} is failing{}: {}, the latest with {}{}. {}", ModelCalled(model),
                     ForWhom(sufferers), share, ReasonName(last.reason()),
                     last.message().empty() ? "" : " (" + last.message() + ")",
                     AdviceFor(last.reason()));
}

std::string ExplainFailingModel(const Status& status, const v1::ModelStatus& model) {
  Sufferers sufferers;
  for (const v1::SessionStatus& session : status.sessions()) {
    const v1::FailedRequest& last = session.traffic().last_failure();
    if (!last.model().empty() && last.model() == FailingName(model) && last.age_ms() < kLatelyMs) {
      sufferers[session.id()] = session.name();
    }
  }
  // That session may be gone.
  if (const v1::FailedRequest& last = model.traffic().last_failure(); last.session_id() != 0) {
    sufferers[last.session_id()] = last.session_name();
  }
  return ExplainFailing(FailingName(model), model.traffic(), sufferers);
}

std::string ExplainStuck(const Status& status, const v1::ModelStatus& model) {
  Sufferers sufferers;
  for (const v1::SessionStatus& session : status.sessions()) {
    if (session.traffic().stuck() > 0 && session.traffic().stuck_model() == model.name()) {
      sufferers[session.id()] = session.name();
    }
  }
  return fmt::format(
      "{} is stuck{}: Triton has been silent on {} for {}. Read Triton's log, and reload the model "
      "or restart Triton. If the model may take that long, raise stuck_after",
      ModelCalled(model.name()), ForWhom(sufferers), Count(model.traffic().stuck(), "request"),
      Age(model.traffic().stuck_ms()));
}

}  // namespace

std::vector<std::string> FindRequestProblems(const Status& status) {
  std::vector<std::string> problems;
  for (const v1::ModelStatus& model : status.models()) {
    if (model.traffic().stuck() > 0) {
      problems.push_back(ExplainStuck(status, model));
    }
  }
  std::set<std::string> named;
  for (const v1::ModelStatus& model : status.models()) {
    if (model.traffic().failing()) {
      named.insert(FailingName(model));
      problems.push_back(ExplainFailingModel(status, model));
    }
  }
  for (const v1::SessionStatus& session : status.sessions()) {
    const std::string& model = session.traffic().last_failure().model();
    if (session.traffic().failing() && !session.ended() && !named.contains(model)) {
      problems.push_back(
          ExplainFailing(model, session.traffic(), {{session.id(), session.name()}}));
    }
  }
  return problems;
}

std::optional<std::string> FindProblem(const Status& status) {
  const v1::UpstreamStatus& upstream = status.upstream();
  if (!upstream.problem().empty()) {
    return upstream.problem();
  }
  if (!upstream.ready()) {
    return fmt::format("Triton at {} is not ready", upstream.address());
  }
  if (!upstream.readiness_problem().empty()) {
    return upstream.readiness_problem();
  }
  if (const auto full = std::ranges::find_if(status.memory(), IsFull);
      full != status.memory().end()) {
    return ExplainFull(status, *full);
  }
  if (const std::vector<std::string> problems = FindRequestProblems(status); !problems.empty()) {
    const size_t rest = problems.size() - 1;
    return problems.front() + (rest > 0 ? fmt::format(". The tables mark {} more", rest) : "");
  }
  if (!upstream.http_problem().empty()) {
    return "inference goes over gRPC, not HTTP: " + upstream.http_problem();
  }
  return std::nullopt;
}

std::vector<std::string> FindWarnings(const Status& status) {
  constexpr size_t kMostNamed = 8;
  std::map<std::string, std::set<uint64_t>> sharers;
  for (const v1::LeaseStatus& lease : status.leases()) {
    if (lease.shared_with() > 0) {
      sharers[lease.path()].insert(lease.session_id());
    }
  }
  std::vector<std::string> warnings(status.warnings().begin(), status.warnings().end());
  for (const auto& [path, sessions] : sharers) {
    if (warnings.size() == status.warnings_size() + kMostNamed) {
      warnings.push_back(fmt::format("{} more files are shared", sharers.size() - kMostNamed));
      break;
    }
    warnings.push_back(
        fmt::format("{} is registered by several processes (#{}), which overwrite each other's "
                    "bytes. Give each a key of its own",
                    path, fmt::join(sessions, ", #")));
  }
  return warnings;
}

}  // namespace tensorlease::daemon
