#include "cli/connection.h"

#include <grp.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/support/channel_arguments.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <fstream>

#include "base/text.h"
#include "cli/settings.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

constexpr v1::Reason kUnavailable = v1::REASON_DAEMON_UNAVAILABLE;

// Explains whether the socket itself or a folder above it denies this user access.
std::string ExplainNoPermission(const std::string& socket_path) {
  std::filesystem::path obstacle = std::filesystem::absolute(socket_path);
  struct stat file = {};
  while (stat(obstacle.c_str(), &file) != 0 && obstacle.has_relative_path()) {
    obstacle = obstacle.parent_path();
  }
  const mode_t needed = S_ISDIR(file.st_mode) ? S_IXGRP : S_IWGRP;
  if ((file.st_mode & needed) == 0) {
    return fmt::format("{} has mode {:04o}, and is open only to its owner {}.",
                       Quoted(obstacle.string()), file.st_mode & ALLPERMS,
                       Quoted(UserName(file.st_uid)));
  }
  if (file.st_gid == 0) {
    return fmt::format(
        "{} is open only to root's group: use sudo, or set the daemon's socket_group.",
        Quoted(obstacle.string()));
  }
  const group* entry = getgrgid(file.st_gid);
  const std::string name = entry != nullptr ? entry->gr_name : std::to_string(file.st_gid);
  return fmt::format("Join the group {}: `sudo usermod -aG {} {}`, then log in again.",
                     Quoted(name), name, UserName(geteuid()));
}

std::string StartCommand(const std::string& socket_path) {
  if (socket_path.ends_with("/.tensorlease/tensorlease.sock")) {
    return "systemctl --user start tensorlease";
  }
  const auto instance = PackagedInstance::At(socket_path, &PackagedInstance::Socket);
  return "sudo systemctl start " + instance.value_or(PackagedInstance()).Unit();
}

// The process that listens at the other end if a signal has stopped it, and otherwise 0.
pid_t StoppedPeer(const Fd& connection) {
  ucred peer = {};
  socklen_t size = sizeof peer;
  getsockopt(connection.Get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  std::string facts;
  std::getline(std::ifstream(fmt::format("/proc/{}/status", peer.pid)), facts, '\0');
  return facts.find("\nState:\tT") == std::string::npos ? 0 : peer.pid;
}

uint64_t MicrosOrDefault(Duration timeout) {
  return (timeout == Duration::zero() ? kCallTimeout : timeout).count();
}

}  // namespace

Result<Fd> Dial(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  Fd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (fd && connect(fd.Get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0) {
    return fd;
  }
  const int error = errno;
  if (error == ENOENT || error == ECONNREFUSED) {
    return Fail(kUnavailable,
                "the daemon is not running: {} {}. Start it with `{}` or `tensorlease serve`, or "
                "name its socket with --socket or TENSORLEASE_SOCKET.",
                error == ENOENT ? "there is no socket at" : "nothing listens on", Quoted(path),
                StartCommand(path));
  }
  if (error == EACCES || error == EPERM) {
    Failure failure = Fail(kUnavailable, "no permission to connect to {} as user {}. {}",
                           Quoted(path), Quoted(UserName(geteuid())), ExplainNoPermission(path));
    failure.value().set_retryable(false);
    return failure;
  }
  if (error == EAGAIN) {
    return Fail(kUnavailable,
                "the daemon at {} accepts no connections: it is stopped or overloaded.",
                Quoted(path));
  }
  return Fail(kUnavailable, "cannot connect to {}: {}", Quoted(path), ErrnoText(error));
}

Result<Connection> Connection::Open(const std::string& socket_flag) {
  ASSIGN_OR_RETURN(path, FindSocket(socket_flag));
  ASSIGN_OR_RETURN(fd, Dial(path));
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // An error's text travels in the trailers, and a model's may be long.
  arguments.SetInt(GRPC_ARG_MAX_METADATA_SIZE, 1 << 20);
  Connection connection;
  connection.socket_ = path;
  connection.stopped_pid_ = StoppedPeer(fd);
  connection.api_ = v1::TensorLeaseService::NewStub(
      grpc::CreateCustomInsecureChannelFromFd("localhost", fd.Release(), arguments));
  return connection;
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
  if (status.error_code() != grpc::DEADLINE_EXCEEDED) {
    return Fail(kUnavailable, "the daemon at {} went away, or that is not its socket: {}",
                Quoted(socket_), status.error_message());
  }
  const std::string cause =
      stopped_pid_ != 0
          ? fmt::format("a signal has stopped it. Continue it with `kill -CONT {}`", stopped_pid_)
          : "it is stuck, overloaded or failing to start. Its log says which: "
            "`journalctl -u 'tensorlease*'`";
  return Fail(kUnavailable, "the daemon at {} does not answer: {}.", Quoted(socket_), cause);
}

Result<v1::GetStatusResponse> Connection::GetStatus(Detail detail, Duration timeout) {
  constexpr Duration kForAStoppedDaemon = std::chrono::milliseconds(500);
  v1::GetStatusRequest request;
  request.set_brief(detail == Detail::kBrief);
  return Call(&Api::GetStatus, request,
              stopped_pid_ != 0 ? std::min(timeout, kForAStoppedDaemon) : timeout);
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
  ASSIGN_OR_RETURN(leased, Call(&Api::Lease, request));
  return leased.leases().at(0);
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
  grpc::ClientContext context;
  Prepare(request, context, kCallTimeout);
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
