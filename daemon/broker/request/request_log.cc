#include "broker/request/request_log.h"

#include <utility>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

constexpr Duration kPauseAfterWarning = std::chrono::seconds(10);
constexpr size_t kMostLoggedBytes = 1024;
// By Ending.
constexpr std::array<const char*, kEndings> kEndingsInWords = {
    "answered", "refused", "shed", "timed out", "cancelled", "failed in the model", "lost Triton"};

// A shutdown or an outage is logged once, and not for each request that it fails.
bool IsExplainedElsewhere(const Error& error) {
  return error.reason() == v1::REASON_SHUTTING_DOWN ||
         (error.reason() == v1::REASON_UPSTREAM_UNAVAILABLE &&
          error.outcome() == v1::OUTCOME_NOT_RUN);
}

LogFields FieldsOf(const EndedRequest& request) {
  LogFields fields = {
      {"model", Abridged(request.model, kMostLoggedBytes)},
      {"result", EndingName(request.ending)},
      {"duration_us", static_cast<uint64_t>((request.ended - request.arrived).count())},
      {"pid", uint64_t{request.caller.pid}},
      {"uid", uint64_t{request.caller.uid}}};
  if (request.session != nullptr) {
    fields.push_back({"session_id", Number(request.session->id)});
    fields.push_back({"session", request.session->name});
  }
  if (!request.id.empty()) {
    fields.push_back({"request_id", Abridged(request.id, kMostLoggedBytes)});
  }
  if (request.error != nullptr) {
    fields.push_back({"reason", ReasonName(request.error->reason())});
  }
  return fields;
}

}  // namespace

std::string ModelInWords(const std::string& name) {
  return name.empty() ? "unknown or further models" : "model " + Quoted(name);
}

Severity RequestLog::SeverityOf(const EndedRequest& request) {
  if (!IsFailure(request.ending) || IsExplainedElsewhere(*request.error)) {
    return Severity::kDebug;
  }
  Pause& pause = pauses_.at(static_cast<size_t>(request.ending));
  if (request.ended < pause.end || pause.left_out > 0) {
    ++pause.left_out;
    return Severity::kDebug;
  }
  pause.end = request.ended + kPauseAfterWarning;
  return Severity::kWarning;
}

void RequestLog::Write(const EndedRequest& request) {
  const Severity severity = SeverityOf(request);
  if (!IsLogged(severity)) {
    return;
  }
  const std::string who = request.session != nullptr ? request.session->Describe()
                                                     : fmt::format("pid {}", request.caller.pid);
  std::string line =
      fmt::format("request{} to model {} from {}: {} after {}",
                  request.id.empty() ? "" : " " + Quoted(request.id), Quoted(request.model), who,
                  kEndingsInWords.at(static_cast<size_t>(request.ending)),
                  FormatDuration(request.ended - request.arrived));
  if (request.error != nullptr) {
    line += ": " + Abridged(request.error->message(), kMostLoggedBytes);
  }
  LogWithFields(severity, line, FieldsOf(request));
}

void RequestLog::SumUp(const std::string& model, TimePoint now) {
  for (size_t index = 0; index < kEndings; ++index) {
    Pause& pause = pauses_[index];
    if (pause.left_out == 0 || now < pause.end) {
      continue;
    }
    const uint64_t count = std::exchange(pause.left_out, 0);
    pause.end = now + kPauseAfterWarning;
    LogWithFields(
        Severity::kWarning,
        fmt::format("{} to {}: {}", Count(count, "more request"), ModelInWords(model),
                    kEndingsInWords[index]),
        {{"model", model}, {"result", EndingName(static_cast<Ending>(index))}, {"count", count}});
  }
}

}  // namespace tensorlease::daemon
