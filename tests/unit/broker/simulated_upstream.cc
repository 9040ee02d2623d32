#include "simulated_upstream.h"

#include <algorithm>
#include <functional>

#include "models.h"

namespace tensorlease::daemon {
namespace {

Failure Fault(v1::Reason reason, v1::Outcome outcome) {
  Failure failure = Fail(reason, "a simulated fault");
  failure.value().set_outcome(outcome);
  failure.value().set_settled(outcome != v1::OUTCOME_UNKNOWN);
  return failure;
}

Failure Unreachable() {
  return Fault(v1::REASON_UPSTREAM_UNAVAILABLE, v1::OUTCOME_NOT_RUN);
}

std::shared_ptr<const Model> ModelNamed(const std::string& name) {
  static const Model kPlain = ModelFromText(R"(
      inputs { name: "in" datatype: DATA_TYPE_UINT8 shape: -1 }
      outputs { name: "out" datatype: DATA_TYPE_UINT8 shape: -1 })");
  Model model = kPlain;
  model.info.set_name(name);
  model.info.set_stateful(name == "stateful");
  model.info.set_decoupled(name == "decoupled");
  return std::make_shared<const Model>(std::move(model));
}

v1::InferResponse Response(bool in_region) {
  static const auto kResponse = FromText<v1::InferResponse>(
      R"(outputs { name: "out" datatype: DATA_TYPE_UINT8 shape: 4 data: "four" })");
  v1::InferResponse response = kResponse;
  if (in_region) {
    response.mutable_outputs(0)->clear_data();
  }
  return response;
}

}  // namespace

Result<> SimulatedUpstream::Available() const {
  return reachable_ ? Result<>() : Unreachable();
}

void SimulatedUpstream::Register(const std::string& name, const RegionAddress& address,
                                 Done<> done) {
  Expect(names_ever_used_.insert(name).second, "no name is registered twice");
  scheduler_.events.emplace_back([this, name, address, done = std::move(done)]() mutable {
    if (!reachable_) {
      done(Unreachable());
      return;
    }
    regions.emplace(name, address);
    done({});
  });
}

void SimulatedUpstream::Unregister(const std::string& name, v1::MemoryKind kind, Done<> done) {
  scheduler_.events.emplace_back([this, name, kind, done = std::move(done)]() mutable {
    if (!reachable_) {
      done(Unreachable());
    } else if (InUse(name) && !skips_fences) {
      Unregister(name, kind, std::move(done));
    } else {
      regions.erase(name);
      done({});
    }
  });
}

void SimulatedUpstream::ListRegions(Done<RegionList> done) {
  scheduler_.events.emplace_back([this, done = std::move(done)]() mutable {
    RegionList list;
    for (const auto& [name, address] : regions) {
      list.emplace(name, address.kind);
    }
    // The list may be stale by the time that it arrives.
    scheduler_.events.emplace_back(
        std::bind_front(std::move(done), Available().map([&] { return list; })));
  });
}

std::shared_ptr<const Model> SimulatedUpstream::KnownModel(const std::string& name,
                                                           const std::string& /*version*/) {
  return known_models_[name];
}

void SimulatedUpstream::FetchModel(const std::string& name, const std::string& /*version*/,
                                   Done<std::shared_ptr<const Model>> done) {
  scheduler_.events.emplace_back([this, name, done = std::move(done)]() mutable {
    done(Available().map([&] { return known_models_[name] = ModelNamed(name); }));
  });
}

Task SimulatedUpstream::Infer(const Submission& submission, Done<v1::InferResponse> done) {
  const auto request =
      std::make_shared<Request>(Request{.id = submission.request.id(),
                                        .sequence_id = submission.sequence_id,
                                        .starts = submission.request.sequence_start(),
                                        .ends = submission.request.sequence_end(),
                                        .done = std::move(done)});
  const auto note_touches = [&](const auto& tensors, bool writes) {
    for (const auto& tensor : tensors) {
      if (tensor.has_slice()) {
        request->touches.push_back({.region_name = submission.RegionOf(tensor.slice()),
                                    .range = {tensor.slice().offset(), tensor.slice().byte_size()},
                                    .writes = writes});
      }
    }
  };
  note_touches(submission.request.inputs(), false);
  note_touches(submission.request.outputs(), true);
  requests.push_back(request);
  scheduler_.events.emplace_back([this, request] { Parse(request); });
  return [this, request] { scheduler_.events.emplace_back([this, request] { Break(*request); }); };
}

Task SimulatedUpstream::Stream(const Submission& submission, ResponseSink sink, Done<> done) {
  return Infer(submission, [sink = std::move(sink),
                            done = std::move(done)](Result<v1::InferResponse> reply) mutable {
    done(reply.map([&](const v1::InferResponse& response) { sink(response, [] {}); }));
  });
}

void SimulatedUpstream::Parse(const std::shared_ptr<Request>& request) {
  if (std::ranges::count(requests, request) == 0) {
    return;
  }
  if (!reachable_) {
    if (request->sequence_id) {
      unreachable_sequences.insert(*request->sequence_id);
    }
    Finish(request, Unreachable());
    return;
  }
  for (Touch& touch : request->touches) {
    const auto region = regions.find(touch.region_name);
    if (region == regions.end()) {
      Finish(request, Fault(v1::REASON_REGISTRATION_FAILED, v1::OUTCOME_NOT_RUN));
      return;
    }
    touch.key = region->second.key;
  }
  if (const std::optional<SequenceId>& id = request->sequence_id) {
    if (!request->starts && !live_sequences.contains(*id)) {
      Finish(request, Fault(v1::REASON_SEQUENCE_LOST, v1::OUTCOME_NOT_RUN));
      return;
    }
    const bool was_live = !live_sequences.insert(*id).second;
    sequence_taken_over |= request->starts && was_live && !unreachable_sequences.contains(*id);
    if (request->ends) {
      live_sequences.erase(*id);
    }
  }
  request->running = true;
  scheduler_.events.emplace_back([this, request] {
    Finish(request, Response(std::ranges::any_of(request->touches, &Touch::writes)));
  });
}

void SimulatedUpstream::Finish(const std::shared_ptr<Request>& request,
                               Result<v1::InferResponse> reply) {
  requests.remove(request);
  if (request->done) {
    std::exchange(request->done, nullptr)(std::move(reply));
  }
}

void SimulatedUpstream::Break(Request& request) {
  if (!request.done) {
    return;
  }
  if (request.sequence_id) {
    unreachable_sequences.insert(*request.sequence_id);
  }
  std::exchange(request.done, nullptr)(Fault(v1::REASON_UPSTREAM_UNAVAILABLE, v1::OUTCOME_UNKNOWN));
}

bool SimulatedUpstream::InUse(const std::string& name) const {
  return std::ranges::any_of(requests, [&](const auto& request) {
    return request->running && std::ranges::count(request->touches, name, &Touch::region_name) > 0;
  });
}

void SimulatedUpstream::BreakCall(size_t which) {
  if (!requests.empty()) {
    Break(**std::next(requests.begin(), static_cast<ptrdiff_t>(which % requests.size())));
  }
}

void SimulatedUpstream::Partition() {
  reachable_ = false;
  known_models_.clear();
  on_change();
}

void SimulatedUpstream::Crash() {
  regions.clear();
  live_sequences.clear();
  for (const std::shared_ptr<Request>& request : std::exchange(requests, {})) {
    Break(*request);
  }
  Partition();
}

void SimulatedUpstream::Recover() {
  reachable_ = true;
  on_change();
}

void SimulatedUpstream::UnregisterAll() {
  std::erase_if(regions, [this](const auto& region) { return !InUse(region.first); });
}

}  // namespace tensorlease::daemon
