#include "cli/status_requests.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/request_counts.h"
#include "base/result.h"
#include "cli/status_words.h"

namespace tensorlease::daemon {
namespace {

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

std::string ExplainFailingModel(const v1::GetStatusResponse& status, const v1::ModelStatus& model) {
  constexpr uint64_t kLatelyMs = 60'000;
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

std::string ExplainStuck(const v1::GetStatusResponse& status, const v1::ModelStatus& model) {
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

std::vector<std::string> FindRequestProblems(const v1::GetStatusResponse& status) {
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

std::string DescribeEndings(const v1::RequestCounts& counts) {
  std::vector<std::string> parts;
  for (int index = 0; index < counts.GetDescriptor()->field_count(); ++index) {
    const auto* field = counts.GetDescriptor()->field(index);
    const uint64_t count = counts.GetReflection()->GetUInt64(counts, field);
    if (count > 0 && field->number() != v1::RequestCounts::kAnsweredFieldNumber) {
      std::ranges::replace(parts.emplace_back(fmt::format("{} {}", count, field->name())), '_',
                           ' ');
    }
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace tensorlease::daemon
