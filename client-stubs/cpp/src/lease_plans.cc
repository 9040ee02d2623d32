#include "lease_plans.h"

#include "session.h"

namespace tensorlease::internal {
namespace {

// There is no limit to the number of shapes, so the cache is cleared when it reaches this size.
constexpr std::size_t kMostPlans = 1024;
// A lease with an outdated layout may refuse every write, so no request would reveal the change.
constexpr Duration kPlanLife = std::chrono::seconds(1);

}  // namespace

std::shared_ptr<const v1::Layout> LeasePlans::Plan(const v1::LayoutSpec& spec, Deadline deadline) {
  Key key(spec.model(), spec.SerializeAsString());
  if (const std::scoped_lock lock(mutex_);
      plans_.contains(key) && !plans_.at(key).expiry.passed()) {
    return plans_.at(key).layout;
  }

  v1::PlanLayoutRequest request;
  *request.mutable_layout() = spec;
  auto layout = std::make_shared<const v1::Layout>(
      session_.Call<v1::PlanLayoutResponse>("PlanLayout", request, deadline).layout());

  const std::scoped_lock lock(mutex_);
  if (plans_.size() >= kMostPlans) {
    plans_.clear();
  }
  plans_.insert_or_assign(std::move(key), Entry{.layout = layout, .expiry = Deadline(kPlanLife)});
  return layout;
}

std::shared_ptr<const v1::ModelInfo> LeasePlans::Info(const v1::LayoutSpec& spec,
                                                      const v1::Layout& layout, Deadline deadline) {
  {
    const std::scoped_lock lock(mutex_);
    const auto known = models_.find({spec.model(), spec.version()});
    if (known != models_.end() && known->second->revision() == layout.model_revision()) {
      return known->second;
    }
  }
  return std::make_shared<const v1::ModelInfo>(
      Describe(spec.model(), spec.version(), deadline).model());
}

v1::DescribeModelResponse LeasePlans::Describe(const std::string& model, const std::string& version,
                                               Deadline deadline) {
  v1::DescribeModelRequest request;
  request.set_model(model);
  request.set_version(version);
  auto response = session_.Call<v1::DescribeModelResponse>("DescribeModel", request, deadline);

  const std::scoped_lock lock(mutex_);
  models_[{model, version}] = std::make_shared<const v1::ModelInfo>(response.model());
  std::erase_if(plans_, [&](const auto& plan) {
    return plan.first.first == model &&
           plan.second.layout->model_revision() != response.model().revision();
  });
  return response;
}

void LeasePlans::Forget(const std::string& model) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(plans_, [&](const auto& plan) { return plan.first.first == model; });
  ++generation_;
}

}  // namespace tensorlease::internal
