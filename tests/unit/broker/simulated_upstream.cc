#include "simulated_upstream.h"

#include <algorithm>
#include <functional>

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
  Model model;
  model.info.set_name(name);
  if (name == "stateful") {
    model.stateful_models = {name};
  }
  return std::make_shared<const Model>(std::move(model));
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

void SimulatedUpstream::FindModel(const std::string& name,
                                  Done<std::shared_ptr<const Model>> done) {
  if (known_models_[name] != nullptr) {
    done(known_models_[name]);
    return;
  }
  scheduler_.events.emplace_back([this, name, done = std::move(done)]() mutable {
    done(Available().map([&] { return known_models_[name] = ModelNamed(name); }));
  });
}

void SimulatedUpstream::EndSequence(const v1::InferRequest& /*ending*/, const Dispatch& dispatch,
                                    bool /*streams*/, Done<> done) {
  Infer({.ends = true, .done = std::move(done)}, dispatch);
}

Task SimulatedUpstream::Infer(Request sent, const Dispatch& dispatch) {
  const auto request = std::make_shared<Request>(std::move(sent));
  request->sequence_id = dispatch.sequence_id;
  request->starts = dispatch.sequence_start;
  request->channel = dispatch.channel;
  requests.push_back(request);
  scheduler_.events.emplace_back([this, request] { Parse(request); });
  return [this, weak = std::weak_ptr(request)] {
    scheduler_.events.emplace_back([this, weak] {
      if (const auto open = weak.lock()) {
        Break(*open);
      }
    });
  };
}

// Only a channel keeps requests in order.
bool SimulatedUpstream::FollowsAnother(const Request& request) const {
  const auto first = std::ranges::find_if(requests, [&](const auto& other) {
    return other->channel == request.channel && other->sequence_id == request.sequence_id;
  });
  return request.channel != 0 && first->get() != &request;
}

bool SimulatedUpstream::IsFollowed(const Request& request) const {
  return std::ranges::any_of(requests, [&](const auto& other) {
    return other.get() != &request && other->sequence_id == request.sequence_id;
  });
}

void SimulatedUpstream::Parse(const std::shared_ptr<Request>& request) {
  if (std::ranges::count(requests, request) == 0) {
    return;
  }
  if (FollowsAnother(*request)) {
    scheduler_.events.emplace_back([this, request] { Parse(request); });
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
      if (request->sequence_id && IsFollowed(*request)) {
        spoiled_sequences_.insert(*request->sequence_id);
      }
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
    const bool was_spoiled =
        (request->starts || request->ends) && spoiled_sequences_.erase(*id) > 0;
    sequence_taken_over |=
        request->starts && was_live && !was_spoiled && !unreachable_sequences.contains(*id);
    if (!request->id.empty() && !unreachable_sequences.contains(*id)) {
      const uint64_t number = std::stoull(request->id);
      step_overtook |= !request->starts && number < last_steps_[*id];
      last_steps_[*id] = number;
    }
    if (request->ends) {
      live_sequences.erase(*id);
    }
  }
  request->running = true;
  scheduler_.events.emplace_back([this, request] { Finish(request, {}); });
}

void SimulatedUpstream::Finish(const std::shared_ptr<Request>& request, Result<> reply) {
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
