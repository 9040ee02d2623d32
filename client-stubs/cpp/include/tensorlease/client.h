#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tensorlease/handle.h"
#include "tensorlease/lease.h"
#include "tensorlease/model.h"
#include "tensorlease/request.h"

namespace tensorlease {

struct ConnectOptions {
  // Shown by `tensorlease status`. Default: the program's name.
  std::string name{};
  // Default: $TENSORLEASE_SOCKET, or else where `tensorlease serve` listens by default.
  std::string socket{};
  // If set, waits up to this long for the daemon to start and for Triton to be ready. If the daemon
  // is frozen, a wait for readiness throws kTimeout 3 s late.
  Duration wait{};
  // How much released memory the pool keeps for reuse, and for how long. 0 turns the pool off.
  std::size_t pool_bytes = std::size_t{512} << 20U;
  Duration pool_idle = std::chrono::seconds(10);
  // How long a call waits for the daemon to restart. With 0 it fails at once. InferAsync and
  // InferStream do this waiting before they return.
  Duration reconnect_wait = std::chrono::seconds(10);
};

struct ModelOptions {
  // Default: the version that Triton picks.
  std::string version{};
  // How long to wait for it to become ready.
  Duration wait{};
};

struct ModelEntry {
  std::string name;
  // Empty if it was never loaded.
  std::string version;
  bool ready = false;
  // Triton's state, such as READY or UNAVAILABLE, and the reason for it.
  std::string state;
  std::string reason;
};

struct LoadOptions {
  // Used in place of the repository's configuration.
  std::string config_json{};
  Duration timeout = kForever;
};

struct UnloadOptions {
  // Also unloads the models that were loaded only for this one, such as an ensemble's steps.
  bool unload_dependents = false;
  Duration timeout = kForever;
};

// By Triton's names, such as "trace_rate".
using TraceSettings = std::map<std::string, std::vector<std::string>, std::less<>>;

// A session with the daemon. It lasts until Close, or until the client and all its models, leases,
// futures, streams and sequences are destroyed. All of them are thread-safe. Each client has one
// thread. The library installs no signal handler and raises no SIGPIPE.
//
// The client reconnects by itself when the daemon restarts. If an administrator revokes the
// session, it does not, and every call throws kRevoked.
//
// In a forked child, Client and Model open a new session when first used, and results in host
// memory stay readable. Other inherited objects throw kSessionUnknown.
class Client : public internal::Handle<internal::SessionKeeper> {
 public:
  using Handle::Handle;

  // Throws, with the cause, unless the model is ready.
  Model GetModel(const std::string& name, const ModelOptions& options = {}) const;

  // If memory is short, waits up to `wait`, and then throws kOutOfMemory.
  RawLease Lease(std::size_t byte_size, const Placement& placement = {},
                 Duration timeout = kForever, Duration wait = {}) const;
  // This session's leases as the daemon sees them, those in the pool included.
  std::vector<LeaseInfo> ListLeases() const;

  // Waits up to `wait` for Triton to be ready, and returns whether it is.
  bool Ready(Duration wait = {}) const;
  bool ModelReady(const std::string& name, const ModelOptions& options = {}) const;
  // The models of Triton's repository, loaded or not.
  std::vector<ModelEntry> ListModels(Duration timeout = kForever) const;
  // Triton's statistics for all models, as JSON.
  std::string Statistics(Duration timeout = kForever) const;
  // The trace settings of one model, or by default of the server.
  TraceSettings GetTraceSettings(const std::string& model = {}, Duration timeout = kForever) const;

  // For administrators: root, the daemon's user, and its `admin_group`.
  void LoadModel(const std::string& name, const LoadOptions& options = {}) const;
  void UnloadModel(const std::string& name, const UnloadOptions& options = {}) const;
  // A setting with no values is cleared. Returns all settings, after the change.
  TraceSettings UpdateTraceSettings(const TraceSettings& changes, const std::string& model = {},
                                    Duration timeout = kForever) const;

  // Ends the session now. Requests in flight throw kCancelled. Tensors and views stay valid. If the
  // daemon is down at the time, the next one keeps the leases until this process exits.
  void Close() const;
};

Client Connect(const ConnectOptions& options = {});

}  // namespace tensorlease
