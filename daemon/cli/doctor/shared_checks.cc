#include <optional>

#include "base/text.h"
#include "cli/doctor/checks.h"
#include "config/values.h"
#include "memory/host_memory.h"
#include "upstream/endpoint.h"

namespace tensorlease::daemon {
namespace {

void CheckAccess(Checklist& list, const v1::UpstreamStatus& upstream) {
  if (upstream.refusing()) {
    list.Fault("access", upstream.problem());
    // If root owns the port, it must be a container engine, since Triton as root would have had
    // access.
    const uint32_t owner = OwnerOfAddress(upstream.address()).value_or(0);
    if (upstream.problem().find("--upstream-user") != std::string::npos && owner != 0) {
      list.Note("access", fmt::format("Triton's port belongs to {0}, so try --upstream-user {0}",
                                      UserName(owner)));
    }
    return;
  }
  if (!upstream.problem().empty()) {
    list.Fault("version", upstream.problem());
  }
  if (upstream.copying_reason().empty()) {
    list.Pass("access", "Triton maps the daemon's memory, and takes its calls");
  } else {
    list.Note("access", "tensors are copied, because " + upstream.copying_reason());
  }
}

bool SharesMemory(const v1::UpstreamStatus& upstream) {
  return upstream.ready() && !upstream.refusing() && upstream.copying_reason().empty();
}

}  // namespace

bool IsSettled(const v1::UpstreamStatus& upstream) {
  const bool probed = upstream.ready() || !upstream.problem().empty();
  const bool proving_http = SharesMemory(upstream) && !upstream.http_address().empty() &&
                            !upstream.http_in_use() && upstream.http_problem().empty();
  return probed && !proving_http;
}

void CheckUpstream(Checklist& list, const v1::UpstreamStatus& upstream) {
  if (!upstream.ready()) {
    const std::string silent = fmt::format("Triton at {} does not answer", upstream.address());
    list.Fault("triton", upstream.problem().empty() ? silent : upstream.problem());
    return;
  }
  list.Pass("triton", fmt::format("{} answers at {}{}",
                                  ServerWithVersion(upstream.other_server(), upstream.version()),
                                  upstream.address(), upstream.tls() ? ", over TLS" : ""));
  if (!upstream.readiness_problem().empty()) {
    list.Fault("models", upstream.readiness_problem());
  }
  CheckAccess(list, upstream);
  if (upstream.http_in_use()) {
    list.Pass("http", upstream.http_address() + " is the same server");
  } else if (!upstream.http_problem().empty()) {
    list.Fault("http", upstream.http_problem());
  } else if (!IsSettled(upstream)) {
    list.Fault("http", upstream.http_address() + " does not answer. Correct --upstream-http");
  }
}

void CheckFreeShm(Checklist& list, uint64_t unused) {
  if (const std::optional<uint64_t> free = FreeShmBytes(); free && *free < unused) {
    list.Note("memory", fmt::format("{} has only {} free, though the limit allows {} more. Look "
                                    "for what else fills it",
                                    kShmDirectory, FormatBytes(*free), FormatBytes(unused)));
  }
}

void MentionGpu(Checklist& list, const std::string& problem) {
  list.Note("gpu", problem.empty() ? "not tried: --gpu does" : "host memory only: " + problem);
}

}  // namespace tensorlease::daemon
