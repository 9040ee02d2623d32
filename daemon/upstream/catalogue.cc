#include "upstream/catalogue.h"

#include <algorithm>
#include <functional>
#include <set>

#include "base/proto_json.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {
namespace {

using inference::ModelConfigResponse;

constexpr Duration kLookupDeadline = std::chrono::seconds(30);

v1::TensorSpec DescribeTensor(const auto& tensor, bool batched) {
  v1::TensorSpec spec;
  spec.set_name(tensor.name());
  // The two enums have the same numbers.
  spec.set_datatype(static_cast<v1::DataType>(tensor.data_type()));
  spec.set_is_shape_tensor(tensor.is_shape_tensor());
  if (batched) {
    spec.add_shape(-1);
  }
  spec.mutable_shape()->MergeFrom(tensor.dims());
  return spec;
}

// For an iterative sequence, Triton makes the id and the flags itself.
bool NeedsSequence(const inference::ModelConfig& config) {
  return config.has_sequence_batching() && !config.sequence_batching().iterative_sequence();
}

v1::ModelInfo DescribeInterface(const inference::ModelConfig& config) {
  const bool batches = config.max_batch_size() > 0;
  v1::ModelInfo info;
  for (const inference::ModelInput& input : config.input()) {
    v1::TensorSpec& spec = *info.add_inputs();
    spec = DescribeTensor(input, batches && !input.is_shape_tensor());
    spec.set_optional(input.optional());
  }
  for (const inference::ModelOutput& output : config.output()) {
    *info.add_outputs() = DescribeTensor(output, batches);
  }
  info.set_max_batch_size(config.max_batch_size());
  info.set_decoupled(config.model_transaction_policy().decoupled());
  info.set_stateful(NeedsSequence(config));
  // Never 0, and small enough for JavaScript's numbers.
  info.set_revision((std::hash<std::string>()(info.SerializeAsString()) >> 12) + 1);
  return info;
}

// An ensemble has no instances of its own, so its capacity is not known.
uint32_t CapacityOf(const inference::ModelConfig& config) {
  uint32_t instances = 0;
  for (const inference::ModelInstanceGroup& group : config.instance_group()) {
    instances += group.count() * std::max(group.gpus_size(), 1);
  }
  return instances * (config.has_dynamic_batching() ? std::max(config.max_batch_size(), 1) : 1);
}

Model::SeenIds SeenIdsOf(const inference::ModelConfig& config) {
  using Control = inference::ModelSequenceBatching::Control;
  for (const auto& input : config.sequence_batching().control_input()) {
    for (const Control& control : input.control()) {
      if (control.kind() == Control::CONTROL_SEQUENCE_CORRID) {
        return control.data_type() == inference::TYPE_STRING ? Model::SeenIds::kText
                                                             : Model::SeenIds::kNumbers;
      }
    }
  }
  return Model::SeenIds::kNone;
}

// Whether two of an ensemble's steps can be under way at once.
bool HasParallelSteps(const inference::ModelConfig& config) {
  using Step = inference::ModelEnsembling::Step;
  std::set<std::string> tensors;
  for (const inference::ModelInput& input : config.input()) {
    tensors.insert(input.name());
  }
  const auto is_ready = [&](const Step* step) {
    return std::all_of(step->input_map().begin(), step->input_map().end(),
                       [&](const auto& input) { return tensors.contains(input.second); });
  };
  const auto& steps = config.ensemble_scheduling().step();
  std::vector<const Step*> waiting(steps.pointer_begin(), steps.pointer_end());
  while (std::ranges::count_if(waiting, is_ready) == 1) {
    const auto next = std::ranges::find_if(waiting, is_ready);
    for (const auto& [name, tensor] : (*next)->output_map()) {
      tensors.insert(tensor);
    }
    waiting.erase(next);
  }
  // A decoupled step goes on while the next one works on its first response.
  return !waiting.empty() || (!steps.empty() && config.model_transaction_policy().decoupled());
}

// Adds one step's state to its ensemble. `step` is null if its configuration could not be read.
void AddStep(const inference::ModelConfig* step, Model& ensemble) {
  if (step == nullptr) {
    ensemble.stateful_models.insert(Model::kAnyModel);
    ensemble.seen_ids = Model::SeenIds::kAny;
    return;
  }
  if (!step->has_sequence_batching()) {
    return;
  }
  // The revision stays, because an ensemble's layouts do not depend on this.
  ensemble.info.set_stateful(ensemble.info.stateful() || NeedsSequence(*step));
  ensemble.stateful_models.insert(step->name());
  ensemble.sequence_idle_limit =
      std::max(ensemble.sequence_idle_limit,
               DurationFromMicros(step->sequence_batching().max_sequence_idle_microseconds()));
  const Model::SeenIds seen = SeenIdsOf(*step);
  if (ensemble.seen_ids == Model::SeenIds::kNone) {
    ensemble.seen_ids = seen;
  } else if (seen != Model::SeenIds::kNone && seen != ensemble.seen_ids) {
    ensemble.seen_ids = Model::SeenIds::kAny;
  }
}

// Asks Triton for a model's configuration and metadata, and then for each step's configuration.
struct Lookup {
  GrpcClient& client;
  Catalogue::Fetched done;
  Model model;
  // The steps, by name and version.
  std::set<std::pair<std::string, std::string>> asked;
  size_t answered = 0;
};

void AskForSteps(const std::shared_ptr<Lookup>& lookup, const inference::ModelConfig& config) {
  auto on_reply = [lookup](const Result<ModelConfigResponse>& step) {
    ++lookup->answered;
    AddStep(step ? &step->config() : nullptr, lookup->model);
    AskForSteps(lookup, step ? step->config() : inference::ModelConfig::default_instance());
  };
  for (const auto& step : config.ensemble_scheduling().step()) {
    const auto version = step.model_version() < 0 ? "" : std::to_string(step.model_version());
    if (lookup->asked.emplace(step.model_name(), version).second) {
      lookup->client.Call<ModelConfigResponse>("ModelConfig", NameModel(step.model_name(), version),
                                               kLookupDeadline, on_reply);
    }
  }
  if (lookup->answered == lookup->asked.size()) {
    lookup->done(std::make_shared<const Model>(std::move(lookup->model)));
  }
}

void LookUp(const std::shared_ptr<Lookup>& lookup, const inference::ModelName& name) {
  auto on_config = [lookup, name](Result<ModelConfigResponse> config) {
    if (!config) {
      lookup->done(Forward(config));
      return;
    }
    auto on_metadata = [lookup, config = std::move(*config)](const auto& metadata) {
      if (!metadata) {
        lookup->done(Forward(metadata));
        return;
      }
      lookup->model = DescribeModel(config.config(), *metadata);
      AskForSteps(lookup, config.config());
    };
    lookup->client.Call<inference::ModelMetadataResponse>("ModelMetadata", name, kLookupDeadline,
                                                          std::move(on_metadata));
  };
  lookup->client.Call<ModelConfigResponse>("ModelConfig", name, kLookupDeadline, on_config);
}

}  // namespace

inference::ModelName NameModel(const std::string& name, const std::string& version) {
  inference::ModelName request;
  request.set_name(name);
  request.set_version(version);
  return request;
}

Model DescribeModel(const inference::ModelConfig& config,
                    const inference::ModelMetadataResponse& metadata) {
  Model model = {.info = DescribeInterface(config),
                 .config_json = ToJson(config),
                 .capacity = CapacityOf(config),
                 .priority_levels = config.dynamic_batching().priority_levels(),
                 .default_priority = config.dynamic_batching().default_priority_level(),
                 .has_parallel_steps = HasParallelSteps(config),
                 .is_cached = config.response_cache().enable()};
  model.info.set_name(metadata.name());
  model.info.set_platform(metadata.platform());
  *model.info.mutable_versions() = metadata.versions();
  for (const inference::ModelInput& input : config.input()) {
    if (input.is_non_linear_format_io()) {
      model.padded_inputs.insert(input.name());
    }
  }
  AddStep(&config, model);
  return model;
}

std::shared_ptr<const Model> Catalogue::Find(const std::string& name, const std::string& version) {
  const auto entry = entries_.find({name, version});
  if (entry == entries_.end()) {
    return nullptr;
  }
  entry->second.last_used = triton_.loop.Now();
  return entry->second.model;
}

bool Catalogue::Has(const std::string& name) const {
  // Each name that a client has asked for may have an entry, so do not look at them all.
  auto entry = entries_.lower_bound({name, ""});
  for (; entry != entries_.end() && entry->first.first == name; ++entry) {
    if (entry->second.model != nullptr) {
      return true;
    }
  }
  return false;
}

void Catalogue::Fetch(const std::string& name, const std::string& version, Fetched done) {
  if (const Result<> available = triton_.Available(); !available) {
    triton_.loop.Soon(std::bind_front(std::move(done), Forward(available)));
    return;
  }
  Entry& entry = entries_[{name, version}];
  entry.last_used = triton_.loop.Now();
  entry.waiting.push_back(std::move(done));
  if (!entry.fetching) {
    StartFetch({name, version});
  }
}

void Catalogue::StartFetch(const Key& key) {
  static constexpr Duration kRefreshInterval = std::chrono::seconds(1);
  static constexpr Duration kKeptUnused = std::chrono::seconds(30);
  Entry& entry = entries_.at(key);
  entry.fetching = true;
  entry.refresh.reset();
  auto on_fetched = [this, key, &entry,
                     waiters = std::exchange(entry.waiting, {})](const auto& model) mutable {
    entry.fetching = false;
    entry.model = model.value_or(nullptr);
    if (!entry.waiting.empty()) {
      StartFetch(key);
    } else if (model && triton_.loop.Now() - entry.last_used < kKeptUnused) {
      entry.refresh = triton_.loop.After(kRefreshInterval, [this, key] { StartFetch(key); });
    } else {
      entries_.erase(key);
    }
    for (Fetched& waiter : waiters) {
      waiter(model);
    }
  };
  LookUp(std::make_shared<Lookup>(Lookup{triton_.grpc, std::move(on_fetched)}),
         NameModel(key.first, key.second));
}

void Catalogue::Forget(const std::string& name) {
  auto entry = entries_.lower_bound({name, ""});
  for (; entry != entries_.end() && entry->first.first == name; ++entry) {
    entry->second.model.reset();
  }
}

void Catalogue::ForgetAll() {
  std::erase_if(entries_, [](const auto& entry) { return !entry.second.fetching; });
  for (auto& [key, entry] : entries_) {
    entry.model.reset();
  }
}

}  // namespace tensorlease::daemon
