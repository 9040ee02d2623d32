// Triton's table of shared-memory regions. The calls are those of Upstream, which explains them.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "broker/quota/account.h"
#include "broker/upstream.h"
#include "upstream/grpc/client.h"
#include "upstream/http/route.h"

namespace tensorlease::daemon {

class Registry {
 public:
  // When a call cannot reach Triton, `on_unavailable` runs before that call's own callback.
  Registry(Scheduler& scheduler, GrpcClient& client, HttpRoute& http,
           Function<void(const Error&)> on_unavailable)
      : scheduler_(scheduler),
        client_(client),
        http_(http),
        on_unavailable_(std::move(on_unavailable)) {}

  void Register(const std::string& name, const RegionAddress& address, Done<> done);
  void Unregister(const std::string& name, v1::MemoryKind kind, Done<> done);
  void List(const std::string& prefix, Done<RegionList> done);

  // Whether Triton has the region. An error is UPSTREAM_UNAVAILABLE, or a refusal to say.
  void Has(const std::string& name, v1::MemoryKind kind, std::optional<Duration> deadline,
           Done<bool> done);

  // A fence that is pausing has no call open, yet is not over.
  bool Idle() const { return fences_.Used() == 0; }

 private:
  struct Fence;

  void RegisterOverGrpc(const std::string& name, const RegionAddress& address, Done<> done);
  void TryFence(const std::shared_ptr<Fence>& fence);
  void SendDueFences();
  void SendFence(const std::shared_ptr<Fence>& fence);
  void ListFrom(v1::MemoryKind kind, const std::string& prefix, RegionList found,
                Done<RegionList> done);
  Error Classify(const UpstreamFault& fault);

  Scheduler& scheduler_;
  GrpcClient& client_;
  HttpRoute& http_;
  Function<void(const Error&)> on_unavailable_;
  Account fences_;
  std::deque<std::shared_ptr<Fence>> due_fences_;
  int sent_fences_ = 0;
};

}  // namespace tensorlease::daemon
