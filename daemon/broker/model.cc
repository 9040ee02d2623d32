#include "broker/model.h"

#include <algorithm>

#include "base/text.h"
#include "broker/api_limits.h"

namespace tensorlease::daemon {
namespace {

using Specs = google::protobuf::RepeatedPtrField<v1::TensorSpec>;

std::string ListNames(const Specs& specs) {
  constexpr int kMostListed = 16;
  std::string names;
  for (int index = 0; index < std::min(specs.size(), kMostListed); ++index) {
    names += (index > 0 ? ", " : "") + Quoted(specs[index].name());
  }
  return specs.empty() ? "none" : names + (specs.size() > kMostListed ? ", ..." : "");
}

Result<const v1::TensorSpec*> Find(const v1::ModelInfo& model, const Specs& specs, const char* role,
                                   const std::string& name) {
  const auto spec = std::ranges::find(specs, name, &v1::TensorSpec::name);
  if (spec == specs.end()) {
    return FailTensor(v1::REASON_TENSOR_UNKNOWN, name,
                      fmt::format("model {} has no {} {}; it has {}", Quoted(model.name()), role,
                                  Quoted(name), ListNames(specs)));
  }
  return &*spec;
}

}  // namespace

ModelConfig SettingsFor(const Config& config, const std::string& model) {
  const auto settings = config.models.find(model);
  return settings == config.models.end() ? ModelConfig() : settings->second;
}

Failure FailTensor(v1::Reason reason, const std::string& tensor, std::string message) {
  Error error = MakeError(reason, std::move(message));
  error.set_tensor(tensor);
  return Failure(std::move(error));
}

Failure OutputTooSmall(const std::string& tensor, uint64_t needed, uint64_t room) {
  Failure failure =
      FailTensor(v1::REASON_OUTPUT_TOO_SMALL, tensor,
                 fmt::format("output {} needs {} bytes, but its slice has {}: raise its bound, or "
                             "give none",
                             Quoted(tensor), needed, room));
  failure.value().set_needed_byte_size(needed);
  return failure;
}

Failure OutputMisplaced(const std::string& tensor) {
  return FailTensor(
      v1::REASON_INTERNAL, tensor,
      fmt::format("Triton did not put output {} where the request asked for it", Quoted(tensor)));
}

Result<const v1::TensorSpec*> Model::FindInput(const std::string& name) const {
  return Find(info, info.inputs(), "input", name);
}

Result<const v1::TensorSpec*> Model::FindOutput(const std::string& name) const {
  return Find(info, info.outputs(), "output", name);
}

Result<> Model::CheckShape(const v1::TensorSpec& spec, Shape shape, Batch& batch) const {
  const auto mismatch = [&](const std::string& expected, const char* advice = "") {
    return FailTensor(
        v1::REASON_TENSOR_MISMATCH, spec.name(),
        fmt::format("tensor {} of model {}: expected {}, got shape {}{}", Quoted(spec.name()),
                    Quoted(info.name()), expected, FormatShape(shape), advice));
  };
  const auto fits = [](int64_t declared, int64_t given) {
    return given >= 0 && (declared < 0 || declared == given);
  };
  if (!std::ranges::equal(ShapeOf(spec), shape, fits)) {
    return mismatch("shape " + FormatShape(ShapeOf(spec)));
  }
  if (!IsBatched(spec)) {
    return {};
  }
  const int64_t largest = info.stateful() ? 1 : info.max_batch_size();
  const int64_t rows = shape.front();
  if (!batch.may_split && (rows < 1 || rows > largest)) {
    return mismatch(
        largest == 1 ? "a batch of 1" : fmt::format("a batch of 1 to {}", largest),
        CheckMaySplit() ? ". If the rows are independent, the option split takes any number" : "");
  }
  if (rows > largest * kMaxBatches) {
    return FailTensor(v1::REASON_LIMIT_EXCEEDED, spec.name(),
                      fmt::format("tensor {} has {} rows; the limit is {} batches of {}",
                                  Quoted(spec.name()), rows, kMaxBatches, largest));
  }
  if (batch.rows.value_or(rows) != rows) {
    return mismatch(fmt::format("a batch of {} like the other tensors", batch.rows.value_or(rows)));
  }
  batch.rows = rows;
  return {};
}

Result<> Model::CheckMaySplit() const {
  const auto refuse = [this](const char* cause) {
    return Fail(v1::REASON_INVALID_REQUEST, "a request to model {} cannot be split, since {}",
                Quoted(info.name()), cause);
  };
  if (info.stateful()) {
    return refuse("it is stateful, so each request is one step");
  }
  if (info.decoupled()) {
    return refuse("it is decoupled, so its responses cannot be matched to rows");
  }
  const auto has_shape_tensor = [](const Specs& specs) {
    return std::ranges::any_of(specs, &v1::TensorSpec::is_shape_tensor);
  };
  if (has_shape_tensor(info.inputs()) || has_shape_tensor(info.outputs()) ||
      !padded_inputs.empty()) {
    return refuse("it has a shape tensor or a padded input, which is not a list of rows");
  }
  return {};
}

}  // namespace tensorlease::daemon
