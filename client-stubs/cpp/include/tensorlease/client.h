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
  // Shown by `tensorlease status`. Default: the program's.
  std::string name{};
  // Default: $TENSORLEASE_SOCKET, or else /run/tensorlease/tensorlease.sock.
  std::string socket{};
  // If set, waits up to this long for the daemon to be there and for Triton to be ready.
  Duration wait{};
  // How much memory to keep for reuse, and for how long. 0 turns the pool off.
  std::size_t pool_bytes = std::size_t{512} << 20U;
  Duration pool_idle = std::chrono::seconds(10);
  // How long a call waits for the next daemon, if this one goes. 0 fails it at once.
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
  // Triton's word, such as READY or UNAVAILABLE, and its reason.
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

// A session with the daemon. It lasts until Close, or until the client and the models, leases,
// futures, streams and sequences that came from it are gone. All are safe from many threads.
// If the daemon goes, the client reconnects to the next by itself.
//
// A forked child sends nothing on its parent's behalf. Its Client and Models connect anew when
// first used; the rest of what it inherits throws.
class Client : public internal::Handle<internal::SessionKeeper> {
 public:
  using Handle::Handle;

  // Throws, with the cause, unless the model is ready.
  Model GetModel(const std::string& name, const ModelOptions& options = {}) const;

  // If there is no room, queues for it for up to `wait`.
  RawLease Lease(std::size_t byte_size, const Placement& placement = {},
                 Duration timeout = kForever, Duration wait = {}) const;
  // This session's leases as the daemon sees them, those in the pool included.
  std::vector<LeaseInfo> ListLeases() const;

  // Whether Triton is ready, having waited up to `wait` for that.
  bool Ready(Duration wait = {}) const;
  bool ModelReady(const std::string& name, const ModelOptions& options = {}) const;
  // The models of Triton's repository, loaded or not.
  std::vector<ModelEntry> ListModels(Duration timeout = kForever) const;
  // Triton's own document for all models, as JSON.
  std::string Statistics(Duration timeout = kForever) const;
  // Those of one model, or of the server.
  TraceSettings GetTraceSettings(const std::string& model = {}, Duration timeout = kForever) const;

  // For administrators: root, the daemon's user, and its `admin_group`.
  void LoadModel(const std::string& name, const LoadOptions& options = {}) const;
  void UnloadModel(const std::string& name, const UnloadOptions& options = {}) const;
  // A setting with no values is cleared. Returns all settings, after the change.
  TraceSettings UpdateTraceSettings(const TraceSettings& changes, const std::string& model = {},
                                    Duration timeout = kForever) const;

  // Ends the session now. Requests in flight throw kCancelled; tensors and views stay good.
  void Close() const;
};

Client Connect(const ConnectOptions& options = {});

}  // namespace tensorlease
