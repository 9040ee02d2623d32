// Doctor's steps that concern Triton, with or without a daemon.
#include "base/text.h"
#include "cli/doctor/checks.h"
#include "config/values.h"
#include "inference/inference.pb.h"
#include "upstream/endpoint.h"
#include "upstream/grpc/client.h"
#include "upstream/http/client.h"

namespace tensorlease::daemon {
namespace {

enum class Listing : uint8_t { kOpen, kRestricted, kNoAnswer };

constexpr const char* kGrpcFlag = "--grpc-restricted-protocol=shared-memory:KEY=VALUE";
constexpr const char* kHttpFlag = "--http-restricted-api=shared-memory:KEY=VALUE";

Listing ListOverGrpc(Loop& loop, const std::string& address, const TlsConfig& tls) {
  GrpcClient client(loop, {.address = address, .tls = tls});
  Listing listing = Listing::kNoAnswer;
  const auto on_reply = [&](const Result<inference::Empty>& reply) {
    if (reply || IsRestricted(reply.error())) {
      listing = reply ? Listing::kOpen : Listing::kRestricted;
    }
    loop.Stop();
  };
  client.Call<inference::Empty>("SystemSharedMemoryStatus", inference::Empty(), kCallTimeout,
                                on_reply);
  loop.Run();
  return listing;
}

Listing ListOverHttp(Loop& loop, const std::string& address) {
  HttpClient client(loop);
  for (const Endpoint& endpoint : Resolve(address).value_or(std::vector<Endpoint>())) {
    client.SetEndpoint(endpoint,
                       "GET /v2/systemsharedmemory/status HTTP/1.1\r\nHost: localhost\r\n\r\n");
    unsigned status = 0;
    client.Greet([&](const HttpResult& reply) {
      status = reply ? reply->status : 0;
      loop.Stop();
    });
    loop.Run();
    if (status == 200 || status == 401 || status == 403) {
      return status == 200 ? Listing::kOpen : Listing::kRestricted;
    }
  }
  return Listing::kNoAnswer;
}

// Asks Triton for its regions as anyone could: without the daemon's headers or certificate.
void CheckRegionList(Checklist& list, const v1::UpstreamStatus& upstream, const TlsConfig& tls) {
  Loop loop;
  const TlsConfig as_anyone = {
      .enabled = upstream.tls(), .server_name = tls.server_name, .ca_pem = tls.ca_pem};
  std::vector<std::pair<std::string, Listing>> ports = {
      {upstream.address(), ListOverGrpc(loop, upstream.address(), as_anyone)}};
  if (!upstream.http_address().empty()) {
    ports.emplace_back(upstream.http_address(), ListOverHttp(loop, upstream.http_address()));
  }

  std::string open;
  for (const auto& [address, listing] : ports) {
    if (listing == Listing::kOpen) {
      open += (open.empty() ? "" : " and ") + address;
    } else if (listing == Listing::kRestricted) {
      list.Pass("privacy", address + " lists Triton's regions only for those who have its header");
    } else {
      list.Note("privacy", address + " does not answer this process, so its list was not tried");
    }
  }
  if (!open.empty()) {
    list.Note("privacy",
              fmt::format("Triton's region list is open on {}, so whoever can connect there can "
                          "read and write any lease. Start Triton with {} and {}, and give "
                          "upstream.headers both triton-grpc-protocol-KEY and KEY",
                          open, kGrpcFlag, kHttpFlag));
  } else if (upstream.http_address().empty()) {
    list.Note("privacy", fmt::format("Triton's HTTP port is not known, so its list was not tried. "
                                     "It needs {}, or --allow-http=false",
                                     kHttpFlag));
  }
}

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

}  // namespace

bool IsSettled(const v1::UpstreamStatus& upstream) {
  const bool shares_memory =
      upstream.ready() && !upstream.refusing() && upstream.copying_reason().empty();
  const bool proving_http = shares_memory && !upstream.http_address().empty() &&
                            !upstream.http_in_use() && upstream.http_problem().empty();
  return (upstream.ready() || !upstream.problem().empty()) && !proving_http;
}

void CheckUpstream(Checklist& list, const v1::UpstreamStatus& upstream, const TlsConfig& tls) {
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
  if (upstream.copying_reason().empty()) {
    CheckRegionList(list, upstream, tls);
  }
}

}  // namespace tensorlease::daemon
