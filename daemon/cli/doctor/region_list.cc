// Asks Triton for its regions as anyone could: without the daemon's headers or certificate.
#include <grpc/support/log.h>

#include <csignal>

#include "cli/doctor/checks.h"
#include "inference/inference.pb.h"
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
  client.Call<inference::Empty>("SystemSharedMemoryStatus", inference::Empty(), kCallTimeout,
                                [&](const Result<inference::Empty>& reply) {
                                  if (reply) {
                                    listing = Listing::kOpen;
                                  } else if (IsRestricted(reply.error())) {
                                    listing = Listing::kRestricted;
                                  }
                                  loop.Stop();
                                });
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

}  // namespace

void CheckRegionList(Checklist& list, const v1::UpstreamStatus& upstream, const TlsConfig& tls) {
  if (!upstream.ready() || !upstream.copying_reason().empty()) {
    return;
  }
  gpr_set_log_function([](gpr_log_func_args* /*entry*/) {});
  std::signal(SIGPIPE, SIG_IGN);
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

}  // namespace tensorlease::daemon
