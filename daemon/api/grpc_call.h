#pragma once

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/support/byte_buffer.h>

#include <list>
#include <optional>

#include "api/duplex_call.h"
#include "base/completion_thread.h"
#include "broker/account.h"

namespace tensorlease::daemon {

// On the wire, a unary call is a stream of one response, so one class serves every kind.
class GrpcCall final : public DuplexCall {
 public:
  // What all calls of a server have under way.
  struct Tally {
    Account calls;
    Account writes;
  };

  GrpcCall(Scheduler& scheduler, Tally& tally)
      : DuplexCall(scheduler, {.held_bytes = nullptr}), tally_(tally), counted_(tally.calls, 1) {}

  void Begin(const Peer& peer);
  // gRPC is finished with the call, whether or not we are.
  void OnDone();

  std::string Header(const std::string& name) const override;
  Headers OwnHeaders() const override;
  void Receive(Function<void(std::optional<std::string_view>)> received) override;
  // Hands over the message that is in `request`.
  void TakeRequest(Function<void(std::string_view)> use);

  // gRPC fills these in when the call arrives.
  grpc::GenericServerContext context;
  grpc::ByteBuffer request;
  grpc::GenericServerAsyncReaderWriter writer{&context};

 private:
  struct Part {
    grpc::ByteBuffer bytes;
    Task taken;
  };

  void WriteResponse(const Message& response) override;
  void WritePart(const Message& response, Task taken) override;
  void WriteEnd() override;
  void WriteError(const Error& error) override;
  void WriteStatus(const GrpcStatus& status) override;

  void WriteNext();
  void OnWritten(bool written);
  // The tag for a write.
  Completion* Writing(Completion then = [](bool) {});
  // Nothing if the call has no deadline.
  std::optional<Duration> TimeLeft() const;

  Tally& tally_;
  Charge counted_;
  std::list<Part> parts_;
  std::optional<grpc::Status> status_;
  bool writing_ = false;
  bool done_ = false;
};

}  // namespace tensorlease::daemon
