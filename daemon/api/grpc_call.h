#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/byte_buffer.h>

#include <list>
#include <optional>

#include "api/call.h"
#include "base/completion_thread.h"
#include "broker/account.h"

namespace tensorlease::daemon {

// On the wire, a unary call is a stream of one response, so one class serves both.
class GrpcCall final : public Call {
 public:
  GrpcCall(Scheduler& scheduler, Account& calls) : Call(scheduler, {}), counted_(calls, 1) {}

  void Begin(const Peer& peer);
  // gRPC is finished with the call, whether or not we are.
  void OnDone();

  std::string Header(const std::string& name) const override;

  // gRPC fills these in when the call arrives.
  grpc::ServerContext context;
  grpc::ByteBuffer request;
  grpc::ServerAsyncWriter<grpc::ByteBuffer> writer{&context};

 private:
  struct Part {
    grpc::ByteBuffer bytes;
    Task taken;
  };

  void WriteResponse(const Message& response) override;
  void WritePart(const Message& response, Task taken) override;
  void WriteEnd() override;
  void WriteError(const Error& error) override;

  void WriteNext();
  void OnWritten(bool written);
  Completion* KeepAlive();
  // Nothing if the call has no deadline.
  std::optional<Duration> TimeLeft() const;

  Charge counted_;
  std::list<Part> parts_;
  std::optional<grpc::Status> status_;
  bool writing_ = false;
  bool done_ = false;
};

}  // namespace tensorlease::daemon
