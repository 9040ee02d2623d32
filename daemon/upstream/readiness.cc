#include "upstream/readiness.h"

#include <set>

#include "base/log.h"
#include "base/text.h"
#include "inference/inference.pb.h"
#include "inference/model_control.pb.h"

namespace tensorlease::daemon {
namespace {

std::string ExplainNotReady(const inference::RepositoryIndexResponse& index) {
  constexpr size_t kMostReasonBytes = 400;
  std::string first;
  std::set<std::string> names;
  for (const auto& model : index.models()) {
    // These are the ones that Triton itself overlooks.
    if (model.state().empty() || model.state() == "READY" || model.reason() == "unloaded") {
      continue;
    }
    names.insert(model.name());
    if (first.empty()) {
      first = fmt::format(": model {} is {}{}{}", Quoted(model.name()), model.state(),
                          model.reason().empty() ? "" : ": ",
                          Abridged(model.reason(), kMostReasonBytes));
    }
  }
  return ValidUtf8(fmt::format(
      "Triton says that it is not ready{}. {}Read Triton's log, and fix or unload what fails to "
      "load. Models that are loaded still serve",
      first,
      names.size() > 1 ? fmt::format("`tensorlease models` shows {} more. ", names.size() - 1)
                       : ""));
}

}  // namespace

void Readiness::Check(Duration deadline, Done<> done) {
  stale_at_ = scheduler_.Now() + std::chrono::seconds(5);
  auto on_reply = [this, deadline,
                   done = std::move(done)](const Reply<inference::Verdict>& ready) mutable {
    if (ready && !ready->holds()) {
      Explain(deadline, std::move(done));
    } else if (!ready && !IsRestricted(ready.error())) {
      done(Failure(ClassifyControl(ready.error())));
    } else {
      if (!std::exchange(problem_, "").empty()) {
        Log(Severity::kInfo, "Triton says that it is ready");
      }
      done({});
    }
  };
  client_.Call<inference::Verdict>("ServerReady", inference::Empty(), {.deadline = deadline},
                                   std::move(on_reply));
}

void Readiness::Explain(Duration deadline, Done<> done) {
  // For its index Triton reads the whole repository, which may be far away.
  if (!problem_.empty() && scheduler_.Now() < explained_at_ + std::chrono::seconds(30)) {
    done(Fail(v1::REASON_MODEL_UNAVAILABLE, "{}", problem_));
    return;
  }
  using Index = inference::RepositoryIndexResponse;
  auto on_listed = [this, done = std::move(done)](const Reply<Index>& index) mutable {
    const std::string problem = ExplainNotReady(index.value_or(Index()));
    if (std::exchange(problem_, problem) != problem) {
      Log(Severity::kWarning, "{}", problem);
    }
    explained_at_ = scheduler_.Now();
    done(Fail(v1::REASON_MODEL_UNAVAILABLE, "{}", problem));
  };
  client_.Call<Index>("RepositoryIndex", inference::Empty(), {.deadline = deadline},
                      std::move(on_listed));
}

void Readiness::Forget() {
  problem_.clear();
  stale_at_ = TimePoint::min();
}

}  // namespace tensorlease::daemon
