#include "broker/model.h"

#include <algorithm>

#include "base/text.h"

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
    return FailTensor(v1::REASON_TENSOR_UNKNOWN, name, "model {} has no {} {}; it has {}",
                      Quoted(model.name()), role, Quoted(name), ListNames(specs));
  }
  return &*spec;
}

}  // namespace

ModelConfig SettingsFor(const Config& config, const std::string& model) {
  const auto settings = config.models.find(model);
  return settings == config.models.end() ? ModelConfig() : settings->second;
}

Failure OutputTooSmall(const std::string& tensor, uint64_t needed, uint64_t room) {
  Failure failure =
      FailTensor(v1::REASON_OUTPUT_TOO_SMALL, tensor,
                 "output {} needs {} bytes, but its slice has {}: raise its bound, or "
                 "give none",
                 Quoted(tensor), needed, room);
  failure.value().set_needed_byte_size(needed);
  return failure;
}

Failure OutputMisplaced(const std::string& tensor) {
  return FailTensor(v1::REASON_INTERNAL, tensor,
                    "Triton did not put output {} where the request asked for it", Quoted(tensor));
}

Result<const v1::TensorSpec*> Model::FindInput(const std::string& name) const {
  return Find(info, info.inputs(), "input", name);
}

Result<const v1::TensorSpec*> Model::FindOutput(const std::string& name) const {
  return Find(info, info.outputs(), "output", name);
}

}  // namespace tensorlease::daemon
