#include "upstream/registry.h"

#include "base/region_name.h"
#include "upstream/diagnosis.h"
#include "upstream/http/wire.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;
using inference::Empty;

std::string MethodFor(v1::MemoryKind kind, const char* action) {
  return fmt::format("{}SharedMemory{}", kind == v1::MEMORY_KIND_CUDA ? "Cuda" : "System", action);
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

Failure Registry::Noted(Error error) {
  if (error.reason() == v1::REASON_UPSTREAM_UNAVAILABLE) {
    triton_.monitor.MarkDown(error.upstream_message());
  }
  return Failure(std::move(error));
}

// These calls have no deadline unless the caller asks. One that timed out might still take effect,
// after the fence that was meant to undo it.
void Registry::Register(const std::string& name, const RegionAddress& address, Done<> done) {
  // Each takes a connection, and Triton does one at a time anyway.
  constexpr int kMostOverHttp = 2;
  if (const Result<> shares = triton_.monitor.CheckExtensions(); !shares) {
    triton_.loop.Soon(std::bind_front(std::move(done), shares));
  } else if (!address.device.empty()) {
    auto send = [this, name, done = std::move(done)](const RegionAddress& translated) mutable {
      RegisterOverGrpc(name, translated, std::move(done));
    };
    triton_.gpu_numbering.Translate(address, std::move(send));
  } else if (address.kind == v1::MEMORY_KIND_HOST && triton_.http_route.InUse() &&
             registering_over_http_ < kMostOverHttp) {
    RegisterOverHttp(name, address, std::move(done));
  } else {
    RegisterOverGrpc(name, address, std::move(done));
  }
}

void Registry::RegisterOverHttp(const std::string& name, const RegionAddress& address,
                                Done<> done) {
  auto on_reply = [this, name, address, done = std::move(done)](const HttpResult& reply) mutable {
    --registering_over_http_;
    if (reply && reply->status == 200) {
      done({});
    } else if (!reply && reply.error().sent) {
      done(Noted(ClassifyControl({UpstreamFault::Kind::kBroken, reply.error().cause})));
    } else {
      // Retry over gRPC, so that refusals are diagnosed in one place.
      RegisterOverGrpc(name, address, std::move(done));
    }
  };
  ++registering_over_http_;
  triton_.http_route.Send(EncodeRegistration(name, address), std::move(on_reply));
}

void Registry::RegisterOverGrpc(const std::string& name, const RegionAddress& address,
                                Done<> done) {
  auto on_reply = [this, name, address, done = std::move(done)](Result<Empty> reply) mutable {
    if (reply) {
      done({});
    } else if (IsOutage(reply)) {
      done(Noted(reply.error()));
    } else {
      DiagnoseRefusal(triton_.grpc, reply.error(), name, address, std::move(done));
    }
  };
  if (address.kind == v1::MEMORY_KIND_CUDA) {
    inference::CudaSharedMemoryRegisterRequest request;
    request.set_name(name);
    request.set_raw_handle(address.ipc_handle);
    request.set_device_id(address.upstream_ordinal);
    request.set_byte_size(address.byte_size);
    triton_.grpc.Call<Empty>("CudaSharedMemoryRegister", request, {}, std::move(on_reply));
  } else {
    inference::SystemSharedMemoryRegisterRequest request;
    request.set_name(name);
    request.set_key(address.key);
    request.set_byte_size(address.byte_size);
    triton_.grpc.Call<Empty>("SystemSharedMemoryRegister", request, {}, std::move(on_reply));
  }
}

void Registry::Unregister(const std::string& name, v1::MemoryKind kind, Done<> done) {
  QueueFence(std::make_shared<Fence>(Fence{name, kind, std::move(done), Charge(fences_, 1)}));
}

void Registry::QueueFence(std::shared_ptr<Fence> fence) {
  due_fences_.push_back(std::move(fence));
  SendDueFences();
}

// Triton handles all calls except inference on one thread. Limit the fences in flight, so that
// health checks and new leases do not queue behind them after many clients have died.
void Registry::SendDueFences() {
  constexpr int kMostSentFences = 16;
  for (; !due_fences_.empty() && sent_fences_ < kMostSentFences; ++sent_fences_) {
    const std::shared_ptr<Fence> fence = due_fences_.front();
    due_fences_.pop_front();
    // The reply proves nothing. While a request uses the region, older Tritons refuse, and newer
    // ones succeed but only mark it. The region is gone only when Triton no longer lists it.
    auto check = [this, fence](const Result<Empty>&) {
      Has(fence->name, fence->kind, {}, std::bind_front(&Registry::OnFenceChecked, this, fence));
    };
    triton_.grpc.Call<Empty>(MethodFor(fence->kind, "Unregister"), Named(fence->name), {}, check);
  }
}

void Registry::OnFenceChecked(const std::shared_ptr<Fence>& fence, const Result<bool>& present) {
  --sent_fences_;
  SendDueFences();
  if (present == false || IsOutage(present)) {
    fence->done(WithoutValue(present));
  } else {
    fence->timer = triton_.loop.After(fence->pause, [this, fence] { QueueFence(fence); });
    fence->pause = std::min<Duration>(fence->pause * 2, 100ms);
  }
}

// A Triton that is stopping releases its ports while it still runs requests. Its successor never
// had their regions, so any fence succeeds there, while the old process can still write. So a fence
// counts only if it was made on the Triton that had the request, or once that process has exited.
void Registry::ConfirmFence(TimePoint sent, Task confirmed) {
  unconfirmed_.emplace_back(sent, std::move(confirmed));
  if (next_confirmation_ == nullptr) {
    next_confirmation_ = triton_.loop.After({}, [this] { ConfirmFences(); });
  }
}

void Registry::ConfirmFences() {
  // The answer applies only to fences that were made before it was asked for.
  auto conclude = [this, fences = std::exchange(unconfirmed_, {})](
                      const Result<bool>& is_same_or_gone) mutable {
    for (auto& [sent, confirmed] : fences) {
      if (triton_.grpc.IsClosed() ||
          (is_same_or_gone == true && !triton_.canary.IsMappedByUpstreamReplacedSince(sent))) {
        triton_.loop.Soon(std::move(confirmed));
      } else {
        unconfirmed_.emplace_back(sent, std::move(confirmed));
      }
    }
    next_confirmation_ =
        unconfirmed_.empty() ? nullptr : triton_.loop.After(50ms, [this] { ConfirmFences(); });
  };
  if (triton_.grpc.IsClosed() || !triton_.canary.IsMapped()) {
    conclude(true);
  } else {
    Has(triton_.canary.RegionName(), v1::MEMORY_KIND_HOST, 5s, std::move(conclude));
  }
}

void Registry::Has(const std::string& name, v1::MemoryKind kind, std::optional<Duration> deadline,
                   Done<bool> done) {
  auto on_reply = [this, done = std::move(done)](const GrpcStatus& status,
                                                 const GrpcMessage&) mutable {
    if (status.IsOk() || status.code == grpc::NOT_FOUND) {
      done(status.IsOk());
    } else {
      done(Noted(ClassifyControl(status.Fault())));
    }
  };
  triton_.grpc.Exchange(MethodFor(kind, "Status"), GrpcMessage(Named(name)), {.deadline = deadline},
                        std::move(on_reply));
}

void Registry::List(Done<RegionList> done, v1::MemoryKind kind, RegionList found) {
  using Status = inference::RegionStatusResponse;
  auto on_reply = [this, kind, found = std::move(found),
                   done = std::move(done)](const Result<Status>& reply) mutable {
    if (!reply) {
      done(Noted(reply.error()));
      return;
    }
    for (const auto& [name, region] : reply->regions()) {
      if (name.starts_with(kNameStart) && name != triton_.canary.RegionName()) {
        found[name] = kind;
      }
    }
    if (kind == v1::MEMORY_KIND_HOST) {
      List(std::move(done), v1::MEMORY_KIND_CUDA, std::move(found));
    } else {
      done(triton_.select_own(std::move(found)));
    }
  };
  triton_.grpc.Call<Status>(MethodFor(kind, "Status"), Empty(), {}, std::move(on_reply));
}

}  // namespace tensorlease::daemon
