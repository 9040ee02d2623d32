#pragma once

#include <optional>
#include <string>

#include "api/transport/call.h"
#include "upstream/grpc/client.h"

namespace tensorlease::daemon {

// A gRPC call to another service than ours. Its client may go on sending, and its errors have that
// service's codes.
class DuplexCall : public Call {
 public:
  // `received` gets the next message, or nothing once the client has sent its last. It does not run
  // if the call has ended meanwhile. One at a time.
  virtual void Receive(Function<void(std::optional<std::string>)> received) = 0;

  // Those that the client set itself, and that may be sent on.
  virtual Headers OwnHeaders() const = 0;

  void FinishWith(const GrpcStatus& status) {
    if (End()) {
      InOrder([this, status] { WriteStatus(status); });
    }
  }

 protected:
  using Call::Call;

  virtual void WriteStatus(const GrpcStatus& status) = 0;
};

using DuplexCallPtr = std::shared_ptr<DuplexCall>;

// The code that the .proto gives for the reason.
int GrpcCodeOf(v1::Reason reason);

}  // namespace tensorlease::daemon
