#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "base/duration.h"
#include "base/result.h"
#include "broker/arithmetic.h"
#include "config/config.h"

namespace tensorlease::daemon {

using Shape = std::span<const int64_t>;

inline Shape ShapeOf(const auto& tensor) {
  return {tensor.shape().data(), static_cast<size_t>(tensor.shape().size())};
}

inline v1::Slice SliceOf(uint64_t lease_id, ByteRange range) {
  v1::Slice slice;
  slice.set_lease_id(lease_id);
  slice.set_offset(range.offset);
  slice.set_byte_size(range.size);
  return slice;
}

// What the broker knows of a loaded model.
struct Model {
  // Whether the model is given the id of a sequence, and so may compute with it.
  enum class SeenIds : uint8_t { kNone, kNumbers, kText, kAny };

  // An entry of `stateful_models` for an ensemble step whose configuration could not be read.
  static constexpr const char* kAnyModel = "";

  Result<const v1::TensorSpec*> FindInput(const std::string& name) const;
  Result<const v1::TensorSpec*> FindOutput(const std::string& name) const;

  bool IsEnsemble() const { return info.platform() == "ensemble"; }
  // Whether it keeps state itself. Triton judges a request to an ensemble, which may skip a
  // stateful step or reshape the batch for it.
  bool HasSequenceBatcher() const { return info.stateful() && !IsEnsemble(); }

  // Whether the tensor's first dimension is the batch size.
  bool IsBatched(const v1::TensorSpec& spec) const {
    return info.max_batch_size() > 0 && !spec.is_shape_tensor();
  }

  v1::ModelInfo info;
  std::string config_json;
  // An estimate of how many requests it can run at once: its instances times its batch size.
  uint32_t capacity = 0;
  // 0 if it has no priorities.
  uint64_t priority_levels = 0;
  uint64_t default_priority = 0;
  SeenIds seen_ids = SeenIds::kNone;
  // The models that keep state by a request's sequence id: itself, or an ensemble's steps.
  std::set<std::string> stateful_models;
  // Inputs that the backend takes with padding, so their size does not follow from their shape.
  std::set<std::string> padded_inputs;
  // For an ensemble: whether two of its steps can be under way at once.
  bool has_parallel_steps = false;
  bool is_cached = false;
  // After how long the upstream forgets an idle sequence; 0 if the configuration does not say.
  Duration sequence_idle_limit{0};
};

// The model's own settings, or else the defaults.
ModelConfig SettingsFor(const Config& config, const std::string& model);

// Marks the error of a request that can touch no memory any more.
inline Error Settled(Error error, v1::Outcome outcome = v1::OUTCOME_NOT_RUN) {
  error.set_outcome(outcome);
  error.set_settled(true);
  return error;
}

// Fails with the tensor's name attached.
template <typename... Args>
[[gnu::cold]] Failure FailTensor(v1::Reason reason, const std::string& tensor,
                                 fmt::format_string<Args...> format, Args&&... args) {
  Failure failure = Fail(reason, format, std::forward<Args>(args)...);
  failure.value().set_tensor(tensor);
  return failure;
}

[[gnu::cold]] Failure OutputTooSmall(const std::string& tensor, uint64_t needed, uint64_t room);
[[gnu::cold]] Failure OutputMisplaced(const std::string& tensor);

}  // namespace tensorlease::daemon
