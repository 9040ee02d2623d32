#include "upstream/diagnosis.h"

namespace tensorlease::daemon {

std::string Diagnose(const std::string& text, const RegionAddress& address) {
  const auto says = [&](const char* words) { return text.find(words) != std::string::npos; };
  if (says("Client shared memory is disabled")) {
    return "Triton does not allow shared memory: start it with --allow-client-shm=true";
  }
  if (says("Unable to open shared memory region")) {
    return "Triton cannot open the daemon's files. Either it has a /dev/shm of its own (in Docker, "
           "share one with --ipc), or it runs as another user (name that one with --upstream-user)";
  }
  if (says("GPUs not supported")) {
    return "this Triton was built without GPU support";
  }
  if (address.kind == v1::MEMORY_KIND_CUDA && says("invalid args")) {
    return fmt::format(
        "Triton cannot open the GPU memory on its device {} (\"invalid args\"). Likely causes: it "
        "sees no GPU; it is in another PID or IPC namespace than the daemon; or its device order "
        "differs (set cuda.devices.UUID.upstream_ordinal)",
        address.upstream_ordinal);
  }
  return "Triton refused to register the memory: " + text;
}

}  // namespace tensorlease::daemon
