#include "cli/connection.h"

#include <grpcpp/client_context.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/support/channel_arguments.h>

#include "base/text.h"
#include "cli/dial.h"
#include "cli/settings.h"
#include "tensorlease/v1/tensorlease.grpc.pb.h"

namespace tensorlease::daemon {
namespace {

using Stub = v1::TensorLeaseService::Stub;

constexpr uint64_t kChunkSize = uint64_t{2} << 20;

// A timeout of zero sets no deadline.
void GiveUpAfter(grpc::ClientContext& context, Duration wait) {
  if (wait != Duration::zero()) {
    context.set_deadline(std::chrono::system_clock::now() + wait);
  }
}

// The daemon enforces a request's timeout. This wait is for a daemon that has hung.
Duration LongestWait(uint64_t timeout_us) {
  return timeout_us == 0 ? Duration::zero() : DurationFromMicros(timeout_us) + kCallTimeout;
}

uint64_t MicrosOrDefault(Duration timeout) {
  return (timeout == Duration::zero() ? kCallTimeout : timeout).count();
}

}  // namespace

struct Connection::Channel {
  std::string socket;
  std::optional<pid_t> stopped_pid;
  std::unique_ptr<Stub> stub;
  grpc::ClientContext session_context;
  std::unique_ptr<grpc::ClientReader<v1::OpenSessionResponse>> session;
  std::string token;

  ~Channel() { session_context.TryCancel(); }

  Failure Explain(const grpc::Status& status, const grpc::ClientContext& context) const {
    const auto& trailers = context.GetServerTrailingMetadata();
    const auto trailer = trailers.find("tensorlease-error-bin");
    Error error;
    if (trailer != trailers.end() &&
        error.ParseFromString({trailer->second.begin(), trailer->second.end()})) {
      return Failure(std::move(error));
    }
    if (status.error_code() == grpc::DEADLINE_EXCEEDED && stopped_pid) {
      return Fail(v1::REASON_DAEMON_UNAVAILABLE,
                  "the daemon at {} does not answer: a signal has stopped it. Continue it with "
                  "`kill -CONT {}`.",
                  Quoted(socket), *stopped_pid);
    }
    if (status.error_code() == grpc::DEADLINE_EXCEEDED) {
      return Fail(v1::REASON_DAEMON_UNAVAILABLE,
                  "the daemon at {} does not answer: it is stuck, overloaded or failing to start. "
                  "Its log says which: `journalctl -u 'tensorlease*'`.",
                  Quoted(socket));
    }
    return Fail(v1::REASON_DAEMON_UNAVAILABLE,
                "the daemon at {} went away, or that is not its socket: {}", Quoted(socket),
                status.error_message());
  }

  template <typename Request, typename Response>
  Result<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                     Response*),
                        const Request& request, Duration wait = kCallTimeout) const {
    grpc::ClientContext context;
    GiveUpAfter(context, wait);
    Response response;
    const grpc::Status status = (*stub.*method)(&context, request, &response);
    if (!status.ok()) {
      return Explain(status, context);
    }
    return response;
  }
};

Result<Connection> Connection::Open(const std::optional<std::string>& socket_flag) {
  auto path = FindSocket(socket_flag);
  RETURN_IF_ERROR(path);
  auto fd = Dial(*path);
  RETURN_IF_ERROR(fd);
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // An error's text travels in the trailers, and a model's may be long.
  arguments.SetInt(GRPC_ARG_MAX_METADATA_SIZE, 1 << 20);
  auto channel = std::make_shared<Channel>();
  channel->socket = *path;
  channel->stopped_pid = StoppedPeer(*fd);
  channel->stub = v1::TensorLeaseService::NewStub(
      grpc::CreateCustomInsecureChannelFromFd("localhost", fd->Release(), arguments));
  return Connection(std::move(channel));
}

Result<v1::GetStatusResponse> Connection::GetStatus(Detail detail, Duration timeout) {
  constexpr Duration kForAStoppedDaemon = std::chrono::milliseconds(500);
  v1::GetStatusRequest request;
  request.set_brief(detail == Detail::kBrief);
  return channel_->Call(&Stub::GetStatus, request,
                        channel_->stopped_pid ? std::min(timeout, kForAStoppedDaemon) : timeout);
}

Result<> Connection::AskTriton(Duration timeout, const std::string& model,
                               const std::string& version) {
  v1::ReadyRequest request;
  request.set_model(ValidUtf8(model));
  request.set_version(ValidUtf8(version));
  request.set_strict(true);
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  const auto answer = channel_->Call(&Stub::Ready, request, timeout);
  if (!answer && std::chrono::steady_clock::now() >= deadline) {
    return Fail(v1::REASON_TIMEOUT, "Triton has not answered within {}", FormatTimeout(timeout));
  }
  RETURN_IF_ERROR(answer);
  return answer->ready() ? Result<>() : Failure(answer->obstacle());
}

Result<v1::RevokeResponse> Connection::Revoke(const v1::RevokeRequest& request) {
  return channel_->Call(&Stub::Revoke, request);
}

Result<v1::ListModelsResponse> Connection::ListModels(Duration timeout) {
  v1::ListModelsRequest request;
  request.set_timeout_us(MicrosOrDefault(timeout));
  return channel_->Call(&Stub::ListModels, request, LongestWait(request.timeout_us()));
}

Result<v1::DescribeModelResponse> Connection::DescribeModel(const std::string& model,
                                                            const std::string& version,
                                                            Duration timeout) {
  v1::DescribeModelRequest request;
  request.set_model(ValidUtf8(model));
  request.set_version(ValidUtf8(version));
  request.set_timeout_us(MicrosOrDefault(timeout));
  return channel_->Call(&Stub::DescribeModel, request, LongestWait(request.timeout_us()));
}

Result<v1::LoadModelResponse> Connection::LoadModel(const std::string& model, Duration timeout) {
  v1::LoadModelRequest request;
  request.set_model(ValidUtf8(model));
  request.set_timeout_us(timeout.count());
  return channel_->Call(&Stub::LoadModel, request, LongestWait(request.timeout_us()));
}

Result<v1::UnloadModelResponse> Connection::UnloadModel(const std::string& model,
                                                        Duration timeout) {
  v1::UnloadModelRequest request;
  request.set_model(ValidUtf8(model));
  request.set_timeout_us(timeout.count());
  return channel_->Call(&Stub::UnloadModel, request, LongestWait(request.timeout_us()));
}

Result<> Connection::OpenSession(const std::string& name) {
  v1::OpenSessionRequest request;
  request.set_name(name);
  channel_->session = channel_->stub->OpenSession(&channel_->session_context, request);
  v1::OpenSessionResponse first;
  if (!channel_->session->Read(&first)) {
    return channel_->Explain(channel_->session->Finish(), channel_->session_context);
  }
  channel_->token = first.opened().session();
  return {};
}

Result<v1::LeaseInfo> Connection::Lease(uint64_t byte_size, v1::MemoryKind kind, Duration timeout) {
  v1::LeaseRequest request;
  request.set_session(channel_->token);
  request.set_byte_size(byte_size);
  request.mutable_placement()->set_memory(kind);
  request.set_timeout_us(timeout.count());
  const auto leased = channel_->Call(&Stub::Lease, request, LongestWait(request.timeout_us()));
  RETURN_IF_ERROR(leased);
  return leased->leases().at(0);
}

Result<v1::ReleaseResponse> Connection::Release(uint64_t lease_id) {
  v1::ReleaseRequest request;
  request.set_session(channel_->token);
  request.set_lease_id(lease_id);
  return channel_->Call(&Stub::Release, request);
}

Result<> Connection::Write(uint64_t lease_id, std::string_view bytes) {
  v1::WriteRequest request;
  request.set_session(channel_->token);
  request.set_lease_id(lease_id);
  for (uint64_t offset = 0; offset < bytes.size(); offset += kChunkSize) {
    request.set_offset(offset);
    request.set_data(std::string(bytes.substr(offset, kChunkSize)));
    RETURN_IF_ERROR(channel_->Call(&Stub::Write, request));
  }
  return {};
}

Result<std::string> Connection::Read(const v1::Slice& slice) {
  v1::ReadRequest request;
  request.set_session(channel_->token);
  *request.mutable_slice() = slice;
  const auto read = channel_->Call(&Stub::Read, request);
  RETURN_IF_ERROR(read);
  return read->data();
}

Result<> Connection::Infer(v1::InferRequest request, bool decoupled,
                           const std::function<Result<>(v1::InferResponse&)>& receive) {
  request.set_session(channel_->token);
  const Duration wait = LongestWait(request.timeout_us());
  if (!decoupled) {
    auto response = channel_->Call(&Stub::Infer, request, wait);
    return response.and_then(receive);
  }
  grpc::ClientContext context;
  GiveUpAfter(context, wait);
  v1::InferStreamRequest wrapped;
  *wrapped.mutable_request() = std::move(request);
  const auto stream = channel_->stub->InferStream(&context, wrapped);
  for (v1::InferStreamResponse next; stream->Read(&next);) {
    if (Result<> received = receive(*next.mutable_response()); !received) {
      context.TryCancel();
      return received;
    }
  }
  const grpc::Status status = stream->Finish();
  return status.ok() ? Result<>() : channel_->Explain(status, context);
}

}  // namespace tensorlease::daemon
