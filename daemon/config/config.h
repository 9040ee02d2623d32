// The daemon's settings, with their defaults. Each member is named as its key in the file.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "base/duration.h"

namespace tensorlease::daemon {

inline constexpr const char* kDefaultSocket = "/run/tensorlease/tensorlease.sock";

struct TlsConfig {
  bool enabled = false;
  std::string ca_file;
  std::string cert_file;
  std::string key_file;
  // The name that Triton's certificate must bear. Empty, it is the address's host.
  std::string server_name;
  // These are not keys, but the contents of the three files. With no `ca_pem`, the system's
  // authorities are trusted.
  std::string ca_pem;
  std::string cert_pem;
  std::string key_pem;
};

struct HeaderConfig {
  // A secret, in printable ASCII. It is what `file` held, if that is set.
  std::string value;
  std::string file;
};

struct UpstreamConfig {
  // Triton's gRPC port: "host:port" or "unix:PATH".
  std::string address = "localhost:8001";
  // Triton's HTTP port, "host:port". If set, plain inference goes there, which is faster.
  std::string http_address;
  // The uid that Triton runs as. Not needed if that is root, or the daemon's own.
  std::optional<uint32_t> user;
  // Whether tensors are sent as bytes to a Triton that cannot share memory with the daemon.
  bool copy_fallback = false;
  // Whether, without `http_address`, a local Triton on port 8001 is looked for on port 8000 too.
  bool discover_http = true;
  TlsConfig tls;
  // Sent with every call. By name, in lower case.
  std::map<std::string, HeaderConfig> headers;
};

struct ModelConfig {
  // Requests sent to Triton at once; the rest wait.
  std::optional<uint32_t> max_in_flight;
  // Requests that may wait; the rest are refused. Alone, it asks for a cap that suits the model.
  std::optional<uint32_t> max_queued;
  // Whether a sequence that its client left open is ended with a request of zeros.
  bool end_abandoned_sequences = true;
  // Unset, `Config::stuck_after` applies.
  std::optional<Duration> stuck_after;
};

struct CudaDeviceConfig {
  // The most bytes leased on this GPU. Unset, `CudaConfig::limit` applies.
  std::optional<uint64_t> limit;
  // The GPU's number in Triton's process. Unset, it is detected.
  std::optional<int> upstream_ordinal;
};

struct CudaConfig {
  // The most bytes leased on each GPU. 0 leaves it to the GPU.
  uint64_t limit = 0;
  // By UUID, as nvidia-smi prints it.
  std::map<std::string, CudaDeviceConfig> devices;
};

// How much may be held at once. What is unset is limited only by the wider scopes.
struct Quota {
  // Bytes of host memory, and of all GPUs together. Draining leases count.
  std::optional<uint64_t> memory;
  std::optional<uint64_t> gpu_memory;
  std::optional<uint64_t> leases;
  // Not a key of a session's quota.
  std::optional<uint64_t> sessions;
  // Inference requests that have not settled.
  std::optional<uint64_t> requests;
  // Those that were started and have not ended.
  std::optional<uint64_t> sequences;
};

struct LimitsConfig {
  // Unset, `memory` is what leaves Triton room in /dev/shm and fits the daemon's cgroup.
  Quota total = {.leases = 65536, .sessions = 16384, .requests = 65536, .sequences = 131072};
  Quota per_user;
  Quota per_session = {.sequences = 32768};
  // What is set here replaces `per_user` for one uid, in decimal, or `per_session` for the sessions
  // of one name.
  std::map<std::string, Quota> users;
  std::map<std::string, Quota> sessions;
};

struct TritonApiConfig {
  // Whether the files that a dead process registered through Triton's own API are unlinked.
  bool unlink_files = false;
  // Whether large inline tensors go to Triton through shared memory of the daemon's.
  bool stage_tensors = true;
};

struct MetricsConfig {
  // Where Prometheus may scrape: "host:port". Empty, nowhere.
  std::string address;
};

enum class OnSigterm : uint8_t { kStop, kHandOver };

struct Config {
  std::string socket = kDefaultSocket;
  // The gid that may use the sockets that the daemon makes. Unset, they get its own.
  std::optional<uint32_t> socket_group;
  // Names this daemon's files in /dev/shm: up to 64 letters, digits, '-' and '_'. Empty, the name
  // is derived from the socket's path.
  std::string instance;
  // The gid whose members, like root and the daemon's user, may change the server.
  std::optional<uint32_t> admin_group;
  // "debug", "info", "warning" or "error".
  std::string log_level = "info";
  // "text" or "json".
  std::string log_format = "text";
  // How long Triton may be silent on a request before its model counts as stuck. 0 is for ever.
  Duration stuck_after = std::chrono::minutes(1);
  OnSigterm on_sigterm = OnSigterm::kStop;
  // How long a stop waits for requests in flight, and then for Triton to unregister the leases.
  Duration shutdown_timeout = std::chrono::seconds(10);
  // How long a session of the last daemon is kept for a client whose process cannot be seen.
  Duration resume_grace = std::chrono::seconds(30);
  // How long the loop polls, rather than sleeps, while a reply is due on the HTTP route.
  Duration busy_poll = std::chrono::microseconds(300);
  LimitsConfig limits;
  UpstreamConfig upstream;
  TritonApiConfig triton_api;
  MetricsConfig metrics;
  CudaConfig cuda;
  // By model name.
  std::map<std::string, ModelConfig> models;
};

}  // namespace tensorlease::daemon
