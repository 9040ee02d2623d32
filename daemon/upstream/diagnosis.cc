#include "upstream/diagnosis.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <span>

#include "base/fd.h"
#include "base/random.h"
#include "base/region_name.h"
#include "inference/inference.pb.h"
#include "upstream/http/client.h"

namespace tensorlease::daemon {
namespace {

using inference::Empty;

constexpr Duration kDeadline = std::chrono::seconds(5);
constexpr std::string_view kCannotConnect = "failed to connect to all addresses";
constexpr std::string_view kCannotOpen = "Unable to open shared memory region";

// Only for texts that quote nothing of a client's choosing.
bool Says(std::string_view text, std::string_view words) {
  return text.find(words) != std::string_view::npos;
}

bool AnswersHttp(const Endpoint& endpoint) {
  constexpr std::string_view kRequest = "GET /v2/health/live HTTP/1.0\r\n\r\n";
  constexpr std::string_view kOpening = "HTTP/1.";
  constexpr timeval kWait = {.tv_sec = 1};
  const Fd peer(socket(endpoint.address.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  setsockopt(peer.Get(), SOL_SOCKET, SO_SNDTIMEO, &kWait, sizeof kWait);
  setsockopt(peer.Get(), SOL_SOCKET, SO_RCVTIMEO, &kWait, sizeof kWait);
  const auto* address = reinterpret_cast<const sockaddr*>(&endpoint.address);
  std::string reply(kOpening.size(), '\0');
  return connect(peer.Get(), address, endpoint.length) == 0 &&
         send(peer.Get(), kRequest.data(), kRequest.size(), MSG_NOSIGNAL) > 0 &&
         recv(peer.Get(), reply.data(), reply.size(), MSG_WAITALL) > 0 && reply == kOpening;
}

std::string ExplainHandshake(const std::string& text, const TlsConfig& tls) {
  if (!tls.enabled) {
    return "it closes each connection at once. If Triton was started with --grpc-use-ssl, set "
           "upstream.tls.enabled";
  }
  if (Says(text, "wrong version number") || Says(text, "WRONG_VERSION_NUMBER")) {
    return "that port does not speak TLS. Start Triton with --grpc-use-ssl and give its gRPC port, "
           "or turn upstream.tls off";
  }
  if (Says(text, "certificate verify failed") || Says(text, "CERTIFICATE_VERIFY_FAILED")) {
    return "its certificate is not trusted, or has expired. Set upstream.tls.ca_file to the "
           "authority that signed it";
  }
  if (Says(text, "is not in peer certificate")) {
    return "its certificate is for another name. Set upstream.tls.server_name to that name";
  }
  return "it breaks off the TLS handshake. If Triton was started with --grpc-use-ssl-mutual, set "
         "upstream.tls.cert_file and key_file to a certificate that its --grpc-root-cert signed; "
         "if with no --grpc-use-ssl at all, turn upstream.tls off";
}

std::string ExplainRefusal(const std::string& text, const RegionAddress& address) {
  if (text.starts_with("Client shared memory is disabled")) {
    return fmt::format(
        "Triton does not allow shared memory: start it with --allow-client-shm=true{}",
        address.kind == v1::MEMORY_KIND_HOST ? kCopyAdvice : "");
  }
  if (address.kind == v1::MEMORY_KIND_CUDA && Says(text, "GPUs not supported")) {
    return "this Triton was built without GPU support";
  }
  if (address.kind == v1::MEMORY_KIND_CUDA && Says(text, "invalid args")) {
    // Memory that a program registers for itself comes with no advice.
    return fmt::format("Triton cannot open the GPU memory on its device {} (\"invalid args\"). {}",
                       address.upstream_ordinal,
                       address.ipc_advice.empty()
                           ? "It must see that GPU, and share the user and the PID and IPC "
                             "namespaces of the program that owns the memory"
                           : address.ipc_advice);
  }
  return "Triton refused to register the memory: " + WithHeaderAdvice(WithoutSecrets(text));
}

// What Triton made of a file that anyone may open.
enum class Sight : uint8_t { kSees, kBlind, kUnknown };

std::string ExplainCannotOpen(Sight sight, const RegionAddress& address) {
  if (sight == Sight::kBlind) {
    return fmt::format(
        "Triton does not see the daemon's /dev/shm. Share it: --ipc=container:NAME or --ipc=host "
        "in Docker, one memory-backed emptyDir at /dev/shm in a pod{}",
        kCopyAdvice);
  }
  // Clients may not register files with the daemon's prefix, so any other name is a client's own.
  if (!address.key.starts_with(fmt::format("/{}", kNameStart))) {
    return fmt::format("Triton cannot open {}. Its user must be allowed to read and write it",
                       address.path);
  }
  if (sight == Sight::kSees) {
    return "Triton's user may not open the daemon's files. Name that user with --upstream-user, or "
           "upstream.user in the configuration";
  }
  return "Triton cannot open the daemon's files. Either it has a /dev/shm of its own (in Docker, "
         "share one with --ipc), or it runs as another user (name that one with --upstream-user)";
}

// Triton gives the same error for a file that it cannot find and one that it may not open. To tell
// them apart, offer it an empty file that anyone can open. It cannot map that, so nothing is
// registered.
void TestSight(GrpcClient& client, const std::filesystem::path& path, Function<void(Sight)> done) {
  const Fd file(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) {
    done(Sight::kUnknown);
    return;
  }
  const bool open_to_all = fchmod(file.Get(), 0666) == 0;
  inference::SystemSharedMemoryRegisterRequest request;
  request.set_name(path.filename());
  request.set_key("/" + request.name());
  client.Call<Empty>(
      "SystemSharedMemoryRegister", request, {.deadline = kDeadline},
      [path, open_to_all, done = std::move(done)](const Reply<Empty>& reply) mutable {
        unlink(path.c_str());
        if (!open_to_all || (!reply && reply.error().kind == UpstreamFault::Kind::kBroken)) {
          done(Sight::kUnknown);
        } else {
          done(!reply && reply.error().text.starts_with(kCannotOpen) ? Sight::kBlind
                                                                     : Sight::kSees);
        }
      });
}

void TryMethods(GrpcClient& client, std::span<const char* const> methods,
                Function<void(std::string)> done) {
  if (methods.empty()) {
    done("");
    return;
  }
  // Every request that we try has the model's name as its first field.
  inference::ModelName request;
  request.set_name("tensorlease-probe");
  client.Call<Empty>(methods.front(), request, {.deadline = kDeadline},
                     [&client, methods, done = std::move(done)](const Reply<Empty>& reply) mutable {
                       if (!reply && IsRestricted(reply.error())) {
                         done(fmt::format("Triton refuses {}: {}", methods.front(),
                                          WithHeaderAdvice(reply.error().text)));
                       } else {
                         TryMethods(client, methods.subspan(1), std::move(done));
                       }
                     });
}

}  // namespace

bool IsFailedHandshake(const std::string& text) {
  constexpr auto kWords = std::to_array<std::string_view>(
      {"http1.x", "Socket closed", "reset by peer", "andshake", "peer certificate", "Broken pipe"});
  return text.starts_with(kCannotConnect) &&
         std::ranges::any_of(kWords, [&](std::string_view words) { return Says(text, words); });
}

bool SpeaksHttp(const std::string& address) {
  const Result<std::vector<Endpoint>> endpoints =
      address.starts_with("unix:") ? std::vector<Endpoint>() : Resolve(address);
  return endpoints && std::ranges::any_of(*endpoints, AnswersHttp);
}

std::string DiagnoseOutage(const std::string& text, const UpstreamConfig& config,
                           bool speaks_http) {
  if (text.starts_with("Deadline Exceeded")) {
    return "it does not answer. It is stopped or overloaded, or that is not its gRPC port";
  }
  if (text.starts_with("DNS resolution failed")) {
    return "that name does not resolve. Correct --upstream";
  }
  if (!text.starts_with(kCannotConnect)) {
    return text;
  }
  if (Says(text, "Connection refused") || Says(text, "No such file or directory")) {
    return "nothing listens there. Start Triton, or give its gRPC address to --upstream";
  }
  if (Says(text, "Permission denied")) {
    return "the daemon's user may not connect to it. Check the modes of that socket and its folder";
  }
  if (!IsFailedHandshake(text)) {
    return text;
  }
  if (speaks_http) {
    return "that port speaks HTTP/1, not gRPC. Give Triton's gRPC port (8001) to --upstream, and "
           "its HTTP port to --upstream-http";
  }
  return ExplainHandshake(text, config.tls);
}

void DiagnoseRefusal(GrpcClient& client, const std::string& text, const std::string& name,
                     const RegionAddress& address, Function<void(std::string)> done) {
  if (!text.starts_with(kCannotOpen)) {
    done(ExplainRefusal(text, address));
    return;
  }
  // It has the prefix by which the next daemon would sweep it, but not the region's secret.
  const std::string file = fmt::format("{}{:016x}.probe", RunPrefixOf(name), RandomNumber());
  const auto probe = std::filesystem::path(address.path).replace_filename(file);
  TestSight(client, probe, [address, done = std::move(done)](Sight sight) mutable {
    done(ExplainCannotOpen(sight, address));
  });
}

void FindMissingHeader(GrpcClient& client, Function<void(std::string)> done) {
  static constexpr std::array kMethods = {"ModelMetadata", "ModelConfig", "ModelInfer"};
  TryMethods(client, kMethods, std::move(done));
}

}  // namespace tensorlease::daemon
