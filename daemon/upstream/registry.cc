#include "upstream/registry.h"

#include "inference/inference.pb.h"
#include "upstream/diagnosis.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;
using inference::Empty;
using inference::RegionStatusResponse;

bool IsUnavailable(const Error& error) {
  return error.reason() == v1::REASON_UPSTREAM_UNAVAILABLE;
}

const char* StatusMethod(v1::MemoryKind kind) {
  return kind == v1::MEMORY_KIND_CUDA ? "CudaSharedMemoryStatus" : "SystemSharedMemoryStatus";
}

inference::RegionName Named(const std::string& name) {
  // An empty name would make Triton unregister every client's regions.
  Expect(!name.empty(), "a region has a name");
  inference::RegionName request;
  request.set_name(name);
  return request;
}

}  // namespace

struct Registry::Fence {
  std::string name;
  v1::MemoryKind kind;
  Done<> done;
  Charge counted;
  Duration pause = 1ms;
  Timer timer;
};

Error Registry::Classify(const UpstreamFault& fault) {
  Error error = ClassifyControl(fault);
  if (IsUnavailable(error)) {
    on_unavailable_(error);
  }
  return error;
}

// These calls have no deadline unless the caller asks. One that timed out might still take effect,
// after the fence that was meant to undo it.
void Registry::Register(const std::string& name, const RegionAddress& address, Done<> done) {
  if (!http_.Takes(address)) {
    RegisterOverGrpc(name, address, std::move(done));
    return;
  }
  auto on_reply = [this, name, address, done = std::move(done)](Reply<bool> taken) mutable {
    if (!taken) {
      done(Failure(Classify(taken.error())));
    } else if (*taken) {
      done({});
    } else {
      // Retry over gRPC, so that refusals are diagnosed in one place.
      RegisterOverGrpc(name, address, std::move(done));
    }
  };
  http_.Register(name, address, std::move(on_reply));
}

void Registry::RegisterOverGrpc(const std::string& name, const RegionAddress& address,
                                Done<> done) {
  auto on_reply = [this, name, address, done = std::move(done)](Reply<Empty> reply) mutable {
    if (reply) {
      done({});
      return;
    }
    Error error = Classify(reply.error());
    if (IsUnavailable(error)) {
      done(Failure(std::move(error)));
      return;
    }
    DiagnoseRefusal(client_, reply.error().text, name, address,
                    [error, done = std::move(done)](std::string cause) mutable {
                      error.MergeFrom(MakeError(v1::REASON_REGISTRATION_FAILED, std::move(cause)));
                      done(Failure(std::move(error)));
                    });
  };
  if (address.kind == v1::MEMORY_KIND_CUDA) {
    inference::CudaSharedMemoryRegisterRequest request;
    request.set_name(name);
    request.set_raw_handle(address.ipc_handle);
    request.set_device_id(address.upstream_ordinal);
    request.set_byte_size(address.byte_size);
    client_.Call<Empty>("CudaSharedMemoryRegister", request, {}, std::move(on_reply));
  } else {
    inference::SystemSharedMemoryRegisterRequest request;
    request.set_name(name);
    request.set_key(address.key);
    request.set_byte_size(address.byte_size);
    client_.Call<Empty>("SystemSharedMemoryRegister", request, {}, std::move(on_reply));
  }
}

void Registry::Unregister(const std::string& name, v1::MemoryKind kind, Done<> done) {
  TryFence(std::make_shared<Fence>(
      Fence{.name = name, .kind = kind, .done = std::move(done), .counted = Charge(fences_, 1)}));
}

void Registry::TryFence(const std::shared_ptr<Fence>& fence) {
  due_fences_.push_back(fence);
  SendDueFences();
}

// Triton handles all calls except inference on one thread. Limit the fences in flight, so that
// health checks and new leases do not queue behind them after many clients have died.
void Registry::SendDueFences() {
  constexpr int kMostSentFences = 16;
  while (!due_fences_.empty() && sent_fences_ < kMostSentFences) {
    ++sent_fences_;
    SendFence(due_fences_.front());
    due_fences_.pop_front();
  }
}

// Unregister's reply proves nothing. While a request uses the region, older Tritons refuse, and
// newer ones succeed but only mark it. The region is gone only when Triton no longer lists it.
void Registry::SendFence(const std::shared_ptr<Fence>& fence) {
  auto on_checked = [this, fence](Result<bool> present) {
    --sent_fences_;
    SendDueFences();
    if (present && !*present) {
      fence->done({});
    } else if (!present && IsUnavailable(present.error())) {
      fence->done(Forward(present));
    } else {
      fence->timer = scheduler_.After(fence->pause, [this, fence] { TryFence(fence); });
      fence->pause = std::min<Duration>(fence->pause * 2, 100ms);
    }
  };
  const bool on_gpu = fence->kind == v1::MEMORY_KIND_CUDA;
  client_.Call<Empty>(on_gpu ? "CudaSharedMemoryUnregister" : "SystemSharedMemoryUnregister",
                      Named(fence->name), {}, [this, fence, on_checked](const Reply<Empty>&) {
                        Has(fence->name, fence->kind, std::nullopt, on_checked);
                      });
}

void Registry::Has(const std::string& name, v1::MemoryKind kind, std::optional<Duration> deadline,
                   Done<bool> done) {
  client_.Call<Empty>(StatusMethod(kind), Named(name), {.deadline = deadline},
                      [this, done = std::move(done)](const Reply<Empty>& reply) mutable {
                        if (reply || reply.error().kind == UpstreamFault::Kind::kNotFound) {
                          done(reply.has_value());
                        } else {
                          done(Failure(Classify(reply.error())));
                        }
                      });
}

void Registry::List(const std::string& prefix, Done<RegionList> done) {
  ListFrom(v1::MEMORY_KIND_HOST, prefix, {}, std::move(done));
}

// Adds the regions of this kind to those `found`, and after the host's those on GPUs.
void Registry::ListFrom(v1::MemoryKind kind, const std::string& prefix, RegionList found,
                        Done<RegionList> done) {
  auto on_reply = [this, kind, prefix, found = std::move(found),
                   done = std::move(done)](const Reply<RegionStatusResponse>& reply) mutable {
    if (!reply) {
      done(Failure(Classify(reply.error())));
      return;
    }
    for (const auto& [name, region] : reply->regions()) {
      if (name.starts_with(prefix)) {
        found[name] = kind;
      }
    }
    if (kind == v1::MEMORY_KIND_HOST) {
      ListFrom(v1::MEMORY_KIND_CUDA, prefix, std::move(found), std::move(done));
    } else {
      done(std::move(found));
    }
  };
  client_.Call<RegionStatusResponse>(StatusMethod(kind), Empty(), {}, std::move(on_reply));
}

}  // namespace tensorlease::daemon
