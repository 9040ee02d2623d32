// What a gRPC client sends, from HTTP/2's first frame on.

#include <sys/socket.h>

#include <array>

#include "api/transport/grpc/connection.h"
#include "target.h"

namespace tensorlease::daemon {
namespace {

// Answers each message with one of the same length.
void Echo(const std::shared_ptr<GrpcCall>& call, int& echoes) {
  call->Receive([call, &echoes](const std::optional<std::string>& message) {
    if (!message) {
      call->EndStream();
      return;
    }
    ++echoes;
    v1::ReadResponse response;
    response.set_data(*message);
    call->Send(response, [] {});
    Echo(call, echoes);
  });
}

void RunUntil(Loop& loop, const std::function<bool()>& condition) {
  while (!condition()) {
    loop.Soon([&loop] { loop.Stop(); });
    loop.Run();
  }
}

bool RunGrpcCalls(std::string_view input) {
  static Loop& loop = *new Loop();
  std::array<int, 2> ends{};
  Expect(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "sockets open");
  const Fd client(ends[0]);
  const std::string bytes = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + std::string(input);
  send(client.Get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  shutdown(client.Get(), SHUT_WR);

  int echoes = 0;
  const auto serve = [&echoes](const GrpcCallPtr& call) {
    call->SetLimits({.message_bytes = uint64_t{1} << 20});
    for (const auto& [name, value] : call->OwnHeaders()) {
      Expect(!name.starts_with(':'), "HTTP's own headers are not sent on");
    }
    Echo(call, echoes);
  };
  auto connection = std::make_shared<GrpcConnection>(loop, Fd(ends[1]), Caller(), serve);
  connection->Proceed();
  RunUntil(loop, [&] { return !connection->socket && loop.Idle(); });
  Expect(connection.use_count() == 1, "no call outlives its connection");
  return echoes > 0;
}

std::string Http2Frame(char type, char flags, char stream, const std::string& payload) {
  return std::string{0, 0, static_cast<char>(payload.size()), type, flags, 0, 0, 0, stream} +
         payload;
}

std::string Http2Header(const std::string& name, const std::string& value) {
  return std::string{0, static_cast<char>(name.size())} + name + static_cast<char>(value.size()) +
         value;
}

}  // namespace

FuzzTarget GrpcCallsTarget() {
  using std::string_literals::operator""s;
  enum Type : char { kData = 0, kHeaders = 1, kReset = 3, kSettings = 4 };
  enum Flag : char { kNone = 0, kEndStream = 1, kEndHeaders = 4 };
  const std::string headers = Http2Header(":path", "/a/B") + Http2Header("grpc-timeout", "9S") +
                              Http2Header("grpc-encoding", "deflate") +
                              Http2Header("key-bin", "AP8");
  const std::string plain = "\0\0\0\0\2hi"s;
  const std::string deflated = "\1\0\0\0\x09\x78\x9c\x4b\x04\0\0\x62\0\x62"s;
  const std::string large = "\0\0\2\0\0..."s;
  const std::string calls =
      Http2Frame(kSettings, kNone, 0, "") + Http2Frame(kHeaders, kEndHeaders, 1, headers) +
      Http2Frame(kData, kEndStream, 1, plain + deflated + plain) +
      Http2Frame(kHeaders, kEndHeaders, 3, headers) + Http2Frame(kData, kNone, 3, large) +
      Http2Frame(kHeaders, kEndHeaders, 5, headers) + Http2Frame(kReset, kNone, 5, "\0\0\0\x08"s);
  return {.run = RunGrpcCalls, .seeds = {calls}};
}

}  // namespace tensorlease::daemon
