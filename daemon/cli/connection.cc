#include "cli/connection.h"

#include <grpcpp/create_channel_posix.h>
#include <grpcpp/support/channel_arguments.h>
#include <sys/socket.h>

#include <fstream>

#include "base/text.h"
#include "cli/settings.h"

namespace tensorlease::daemon {
namespace {

uint64_t MicrosOrDefault(Duration timeout) {
  return (timeout == Duration::zero() ? kCallTimeout : timeout).count();
}

// The process that listens at the other end, if a signal has stopped it.
std::optional<pid_t> StoppedPeer(const Fd& connection) {
  ucred peer = {};
  socklen_t size = sizeof peer;
  if (getsockopt(connection.Get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    return std::nullopt;
  }
  std::ifstream facts(fmt::format("/proc/{}/status", peer.pid));
  for (std::string line; std::getline(facts, line);) {
    if (line.starts_with("State:\tT")) {
      return peer.pid;
    }
  }
  return std::nullopt;
}

}  // namespace

Result<Connection> Connection::Open(const std::optional<std::string>& socket_flag) {
  auto path = FindSocket(socket_flag);
  RETURN_IF_ERROR(path);
  auto fd = Dial(*path);
  RETURN_IF_ERROR(fd);
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // An error's text travels in the trailers, and a model's may be long.
  arguments.SetInt(GRPC_ARG_MAX_METADATA_SIZE, 1 << 20);
  Connection connection;
  connection.socket_ = *path;
  connection.stopped_pid_ = StoppedPeer(*fd);
  connection.api_ = v1::TensorLeaseService::NewStub(
      grpc::CreateCustomInsecureChannelFromFd("localhost", fd->Release(), arguments));
  return connection;
}

// The daemon enforces a request's timeout. This wait is for a daemon that has hung.
Duration Connection::LongestWait(uint64_t timeout_us) {
  return timeout_us == 0 ? Duration::zero() : DurationFromMicros(timeout_us) + kCallTimeout;
}

void Connection::GiveUpAfter(grpc::ClientContext& context, Duration wait) {
  if (wait != Duration::zero()) {
    context.set_deadline(std::chrono::system_clock::now() + wait);
  }
}

Result<> Connection::Check(const grpc::Status& status, const grpc::ClientContext& context) const {
  if (status.ok()) {
    return {};
  }
  const auto& trailers = context.GetServerTrailingMetadata();
  const auto trailer = trailers.find("tensorlease-error-bin");
  Error error;
  if (trailer != trailers.end() &&
      error.ParseFromString({trailer->second.begin(), trailer->second.end()})) {
    return Failure(std::move(error));
  }
  if (status.error_code() == grpc::DEADLINE_EXCEEDED && stopped_pid_) {
    return Fail(v1::REASON_DAEMON_UNAVAILABLE,
                "the daemon at {} does not answer: a signal has stopped it. Continue it with "
                "`kill -CONT {}`.",
                Quoted(socket_), *stopped_pid_);
  }
  if (status.error_code() == grpc::DEADLINE_EXCEEDED) {
    return Fail(v1::REASON_DAEMON_UNAVAILABLE,
                "the daemon at {} does not answer: it is stuck, overloaded or failing to start. "
                "Its log says which: `journalctl -u 'tensorlease*'`.",
                Quoted(socket_));
  }
  return Fail(v1::REASON_DAEMON_UNAVAILABLE,
              "the daemon at {} went away, or that is not its socket: {}", Quoted(socket_),
              status.error_message());
}

Result<v1::GetStatusResponse> Connection::GetStatus(Detail detail, Duration timeout) {
  constexpr Duration kForAStoppedDaemon = std::chrono::milliseconds(500);
  v1::GetStatusRequest request;
  request.set_brief(detail == Detail::kBrief);
  return Call(&Api::GetStatus, request,
              stopped_pid_ ? std::min(timeout, kForAStoppedDaemon) : timeout);
}

Result<> Connection::AskTriton(Duration timeout, const std::string& model,
                               const std::string& version) {
  v1::ReadyRequest request;
  request.set_model(ValidUtf8(model));
  request.set_version(ValidUtf8(version));
  request.set_strict(true);
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  const auto answer = Call(&Api::Ready, request, timeout);
  if (!answer && std::chrono::steady_clock::now() >= deadline) {
    return Fail(v1::REASON_TIMEOUT, "Triton has not answered within {}", FormatTimeout(timeout));
  }
  RETURN_IF_ERROR(answer);
  return answer->ready() ? Result<>() : Failure(answer->obstacle());
}

Result<v1::ListModelsResponse> Connection::ListModels(Duration timeout) {
  v1::ListModelsRequest request;
  request.set_timeout_us(MicrosOrDefault(timeout));
  return Call(&Api::ListModels, request);
}

Result<v1::DescribeModelResponse> Connection::DescribeModel(const std::string& model,
                                                            const std::string& version,
                                                            Duration timeout) {
  v1::DescribeModelRequest request;
  request.set_model(ValidUtf8(model));
  request.set_version(ValidUtf8(version));
  request.set_timeout_us(MicrosOrDefault(timeout));
  return Call(&Api::DescribeModel, request);
}

Result<> Connection::OpenSession(const std::string& name) {
  v1::OpenSessionRequest request;
  request.set_name(name);
  session_ = std::make_unique<Session>();
  session_->events = api_->OpenSession(&session_->context, request);
  v1::OpenSessionResponse first;
  if (!session_->events->Read(&first)) {
    return Check(session_->events->Finish(), session_->context);
  }
  token_ = first.opened().session();
  return {};
}

Result<v1::LeaseInfo> Connection::Lease(uint64_t byte_size, v1::MemoryKind kind, Duration timeout) {
  v1::LeaseRequest request;
  request.set_byte_size(byte_size);
  request.mutable_placement()->set_memory(kind);
  request.set_timeout_us(timeout.count());
  const auto leased = Call(&Api::Lease, request);
  RETURN_IF_ERROR(leased);
  return leased->leases().at(0);
}

Result<> Connection::Write(uint64_t lease_id, std::string_view bytes) {
  constexpr uint64_t kChunkSize = uint64_t{2} << 20;
  v1::WriteRequest request;
  request.set_lease_id(lease_id);
  for (uint64_t offset = 0; offset < bytes.size(); offset += kChunkSize) {
    request.set_offset(offset);
    request.set_data(std::string(bytes.substr(offset, kChunkSize)));
    RETURN_IF_ERROR(Call(&Api::Write, request));
  }
  return {};
}

Result<> Connection::InferStream(v1::InferRequest request,
                                 const std::function<Result<>(const v1::InferResponse&)>& receive) {
  request.set_session(token_);
  grpc::ClientContext context;
  GiveUpAfter(context, LongestWait(request.timeout_us()));
  v1::InferStreamRequest wrapped;
  *wrapped.mutable_request() = std::move(request);
  const auto stream = api_->InferStream(&context, wrapped);
  for (v1::InferStreamResponse next; stream->Read(&next);) {
    if (Result<> received = receive(next.response()); !received) {
      context.TryCancel();
      return received;
    }
  }
  return Check(stream->Finish(), context);
}

}  // namespace tensorlease::daemon
