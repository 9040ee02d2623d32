// HTTP/1.1 on the loop, with no thread in between: that is what makes this route the fast one.
// Connections are kept for reuse, and each carries one request at a time.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/loop.h"
#include "config/config.h"
#include "upstream/endpoint.h"

namespace tensorlease::daemon {

struct HttpReply {
  unsigned status = 0;
  // From Inference-Header-Content-Length: where JSON ends and tensors begin.
  std::optional<size_t> json_length;
  std::string body;
};

struct HttpFailure {
  // If false, the server cannot have acted on the request.
  bool sent = false;
  std::string cause;
};

using HttpResult = tl::expected<HttpReply, HttpFailure>;

class HttpClient {
 public:
  // It adds `headers` to every request.
  explicit HttpClient(Loop& loop, const std::map<std::string, HeaderConfig>& headers = {});
  ~HttpClient();

  // Sets where requests go. Each new connection must first answer the harmless `greeting` with 200.
  // A Triton that is stopping drops new connections, and we could not tell whether a real request
  // that was lost that way had run.
  void SetEndpoint(const Endpoint& endpoint, std::string greeting);

  // Sends the greeting on a new connection.
  void Greet(Function<void(HttpResult)> done);

  // `request` is whole, head and body. `done` runs after this has returned.
  void Send(std::string request, Function<void(HttpResult)> done);

  // Breaks every connection.
  void Close();

 private:
  class Connection;

  Connection* FindIdle() const;

  Loop& loop_;
  // The configured headers, already formatted for HTTP.
  std::string headers_;
  Endpoint endpoint_;
  std::string greeting_;
  std::vector<std::unique_ptr<Connection>> connections_;
};

}  // namespace tensorlease::daemon
