#include "upstream/diagnosis.h"

#include <absl/strings/match.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <set>
#include <sstream>

#include "base/fd.h"
#include "base/random.h"
#include "base/region_name.h"
#include "base/text.h"
#include "upstream/catalogue.h"

namespace tensorlease::daemon {
namespace {

// Only for texts that quote nothing of a client's choosing.
using absl::StrContains;
using inference::Empty;

constexpr Duration kDeadline = std::chrono::seconds(5);
constexpr std::string_view kCannotConnect = "failed to connect to all addresses";
constexpr std::string_view kCannotOpen = "Unable to open shared memory region";

const char* ExplainHandshake(const std::string& text, bool uses_tls, bool speaks_http) {
  if (speaks_http) {
    return "that port speaks HTTP/1, not gRPC. Give Triton's gRPC port (8001) to --upstream, and "
           "its HTTP port to --upstream-http";
  }
  if (!uses_tls) {
    return "it closes each connection at once. If Triton was started with --grpc-use-ssl, set "
           "upstream.tls.enabled";
  }
  if (StrContains(text, "wrong version number") || StrContains(text, "WRONG_VERSION_NUMBER")) {
    return "that port does not speak TLS. Start Triton with --grpc-use-ssl and give its gRPC port, "
           "or turn upstream.tls off";
  }
  if (StrContains(text, "certificate verify failed") ||
      StrContains(text, "CERTIFICATE_VERIFY_FAILED")) {
    return "its certificate is not trusted, or has expired. Set upstream.tls.ca_file to the "
           "authority that signed it";
  }
  if (StrContains(text, "is not in peer certificate")) {
    return "its certificate is for another name. Set upstream.tls.server_name to that name";
  }
  return "it breaks off the TLS handshake. If Triton was started with --grpc-use-ssl-mutual, set "
         "upstream.tls.cert_file and key_file to a certificate that its --grpc-root-cert signed; "
         "if with no --grpc-use-ssl at all, turn upstream.tls off";
}

// `sees_files` is whether Triton found a file that anyone may open, if that is known.
std::string ExplainCannotOpen(const RegionAddress& address, std::optional<bool> sees_files) {
  if (sees_files == false) {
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
  if (sees_files == true) {
    return "Triton's user may not open the daemon's files. Name that user with --upstream-user, or "
           "upstream.user in the configuration";
  }
  return "Triton cannot open the daemon's files. Either it has a /dev/shm of its own (in Docker, "
         "share one with --ipc), or it runs as another user (name that one with --upstream-user)";
}

std::string ExplainRefusal(const std::string& text, const RegionAddress& address,
                           std::optional<bool> sees_files) {
  const bool on_gpu = address.kind == v1::MEMORY_KIND_CUDA;
  if (text.starts_with(kCannotOpen)) {
    return ExplainCannotOpen(address, sees_files);
  }
  if (text.starts_with("Client shared memory is disabled")) {
    return fmt::format(
        "Triton does not allow shared memory: start it with --allow-client-shm=true{}",
        on_gpu ? "" : kCopyAdvice);
  }
  if (on_gpu && StrContains(text, "GPUs not supported")) {
    return "this Triton was built without GPU support";
  }
  if (on_gpu && StrContains(text, "invalid args")) {
    // Memory that a program registers for itself comes with no advice.
    return fmt::format("Triton cannot open the GPU memory on its device {} (\"invalid args\"). {}",
                       address.upstream_ordinal,
                       address.ipc_advice.empty()
                           ? "It must see that GPU, and share the user and the PID and IPC "
                             "namespaces of the program that owns the memory"
                           : address.ipc_advice);
  }
  return "Triton refused to register the memory: " + WithHeaderAdvice(text);
}

// Triton gives the same error for a file that it cannot find and one that it may not open. To tell
// them apart, offer it an empty file that anyone can open. It cannot map that, so nothing is
// registered.
void TestSight(GrpcClient& client, const std::filesystem::path& path,
               Function<void(std::optional<bool> sees_files)> done) {
  const Fd file(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) {
    done(std::nullopt);
    return;
  }
  auto on_reply = [path, open_to_all = fchmod(file.Get(), 0666) == 0,
                   done = std::move(done)](const Result<Empty>& reply) mutable {
    unlink(path.c_str());
    const bool sees = reply || !reply.error().upstream_message().starts_with(kCannotOpen);
    done(open_to_all && !IsOutage(reply) ? std::optional(sees) : std::nullopt);
  };
  inference::SystemSharedMemoryRegisterRequest request;
  request.set_name(path.filename());
  request.set_key("/" + request.name());
  client.Call<Empty>("SystemSharedMemoryRegister", request, kDeadline, std::move(on_reply));
}

}  // namespace

ServerFacts DescribeServer(const inference::ServerMetadataResponse& metadata,
                           const std::string& address) {
  ServerFacts server = {.version = metadata.version()};
  const bool shares_memory = std::ranges::count(metadata.extensions(), "system_shared_memory") > 0;
  // Triton can be given another name, and no request works without this extension.
  if (std::ranges::count(metadata.extensions(), "model_configuration") == 0 &&
      metadata.name() != "triton") {
    server.other_name = Quoted(metadata.name());
    server.extensions = Fail(
        v1::REASON_REGISTRATION_FAILED,
        "the server at {} is {}, not Triton, and lacks Triton's {}. Give Triton's gRPC address to "
        "--upstream",
        address, server.other_name,
        shares_memory ? "extension for models' configurations" : "shared-memory extension");
    return server;
  }
  if (!shares_memory) {
    server.extensions = Fail(
        v1::REASON_REGISTRATION_FAILED,
        "the server at {} lacks Triton's shared-memory extension. From 2.68 on, start Triton with "
        "--allow-client-shm=true{}",
        address, kCopyAdvice);
  }
  char dot = 0;
  std::istringstream(server.version) >> server.release.first >> dot >> server.release.second;
  if (server.release.first != 0 && server.release < std::pair(2, 50)) {
    server.too_old = fmt::format(
        "Triton {} is older than 2.50, so a request whose call broke can still write to its lease, "
        "or crash Triton. Upgrade Triton",
        server.version);
  }
  return server;
}

bool IsFailedHandshake(const std::string& text) {
  constexpr std::array kWords = {"http1.x",  "Socket closed",    "reset by peer",
                                 "andshake", "peer certificate", "Broken pipe"};
  return text.starts_with(kCannotConnect) &&
         std::ranges::any_of(kWords, [&](const char* words) { return StrContains(text, words); });
}

std::string DiagnoseOutage(const std::string& text, bool uses_tls, bool speaks_http) {
  if (text.starts_with("Deadline Exceeded")) {
    return "it does not answer. It is stopped or overloaded, or that is not its gRPC port";
  }
  if (text.starts_with("DNS resolution failed")) {
    return "that name does not resolve. Correct --upstream";
  }
  if (!text.starts_with(kCannotConnect)) {
    return text;
  }
  if (StrContains(text, "Connection refused") || StrContains(text, "No such file or directory")) {
    return "nothing listens there. Start Triton, or give its gRPC address to --upstream";
  }
  if (StrContains(text, "Permission denied")) {
    return "the daemon's user may not connect to it. Check the modes of that socket and its folder";
  }
  return IsFailedHandshake(text) ? ExplainHandshake(text, uses_tls, speaks_http) : text;
}

void DiagnoseRefusal(GrpcClient& client, const Error& refusal, const std::string& name,
                     const RegionAddress& address, Done<> done) {
  auto fail = [error = refusal, address,
               done = std::move(done)](std::optional<bool> sees_files) mutable {
    error.MergeFrom(MakeError(v1::REASON_REGISTRATION_FAILED,
                              ExplainRefusal(error.upstream_message(), address, sees_files)));
    done(Failure(std::move(error)));
  };
  if (!refusal.upstream_message().starts_with(kCannotOpen)) {
    fail(std::nullopt);
    return;
  }
  // It has the prefix by which the next daemon would sweep it, but not the region's secret.
  const std::string file = fmt::format("{}{:016x}.probe", RunPrefixOf(name), RandomNumber());
  TestSight(client, std::filesystem::path(address.path).replace_filename(file), std::move(fail));
}

std::string DiagnoseNotReady(const inference::RepositoryIndexResponse& index) {
  constexpr size_t kMostReasonBytes = 400;
  std::string first;
  std::set<std::string> names;
  for (const auto& model : index.models()) {
    // These are the ones that Triton itself overlooks.
    if (model.state().empty() || model.state() == "READY" || model.reason() == "unloaded") {
      continue;
    }
    names.insert(model.name());
    if (first.empty()) {
      first = fmt::format(": model {} is {}{}{}", Quoted(model.name()), model.state(),
                          model.reason().empty() ? "" : ": ",
                          Abridged(model.reason(), kMostReasonBytes));
    }
  }
  return ValidUtf8(fmt::format(
      "Triton says that it is not ready{}. {}Read Triton's log, and fix or unload what fails to "
      "load. Models that are loaded still serve",
      first,
      names.size() > 1 ? fmt::format("`tensorlease models` shows {} more. ", names.size() - 1)
                       : ""));
}

void FindMissingHeader(GrpcClient& client, Function<void(std::string)> done, size_t tried) {
  // Each of their requests has the model's name as its first field.
  static constexpr std::array kMethods = {"ModelMetadata", "ModelConfig", "ModelInfer"};
  auto on_reply = [&client, tried, done = std::move(done)](const Result<Empty>& reply) mutable {
    if (!reply && IsRestricted(reply.error())) {
      done(fmt::format("Triton refuses {}: {}", kMethods[tried],
                       WithHeaderAdvice(reply.error().upstream_message())));
    } else if (tried + 1 < kMethods.size()) {
      FindMissingHeader(client, std::move(done), tried + 1);
    } else {
      done("");
    }
  };
  client.Call<Empty>(kMethods[tried], NameModel("tensorlease-probe"), kDeadline,
                     std::move(on_reply));
}

}  // namespace tensorlease::daemon
