#include "api/grpc_server.h"

#include <absl/strings/numbers.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>

#include <list>
#include <tuple>

#include "api/descriptor_numbers.h"
#include "api/grpc_call.h"
#include "base/completion_thread.h"
#include "base/log.h"
#include "broker/account.h"
#include "grpc/health/v1/health.pb.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;

// Declares the methods of the .proto with bytes for their messages, as generated code would with
// types. gRPC's generic service could take them all too, but reflection would not list it.
class RawService final : public grpc::Service {
 public:
  RawService() {
    for (int index = 0; index < Descriptor().method_count(); ++index) {
      const std::string& path = paths_.emplace_back(
          fmt::format("/{}/{}", Descriptor().full_name(), Descriptor().method(index)->name()));
      AddMethod(new grpc::internal::RpcServiceMethod(
          path.c_str(), grpc::internal::RpcMethod::SERVER_STREAMING, nullptr));
      MarkMethodRaw(index);
    }
  }

  static const google::protobuf::ServiceDescriptor& Descriptor() {
    return *v1::Error::descriptor()->file()->service(0);
  }

  void AwaitCall(int method, GrpcCall& call, grpc::ServerCompletionQueue* queue, void* tag) {
    RequestAsyncServerStreaming(method, &call.context, &call.request, &call.writer, queue, queue,
                                tag);
  }

 private:
  std::list<std::string> paths_;
};

}  // namespace

class GrpcServer::State {
 public:
  State(Loop& loop, const Router& router) : loop_(loop), router_(router) {
    grpc::EnableDefaultHealthCheckService(true);
    // Using the descriptor links it in, and so lets reflection find it.
    std::ignore = grpc::health::v1::HealthCheckRequest::descriptor();
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    // Above our own limit, so that a request just beyond it gets our error and not gRPC's.
    builder.SetMaxReceiveMessageSize(2 * kMaxRequestBytes);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxOpenCalls);
    // No ResourceQuota: to keep to one, gRPC cancels calls of any client, sessions included.
    builder.RegisterService(&service_);
    auto queue = builder.AddCompletionQueue();
    queue_ = queue.get();
    server_ = builder.BuildAndStart();
    Expect(server_ != nullptr, "a gRPC server with no ports starts");
    server_->GetHealthCheckService()->SetServingStatus(RawService::Descriptor().full_name(), true);
    completions_.emplace(loop, std::move(queue));
    for (int method = 0; method < RawService::Descriptor().method_count(); ++method) {
      AwaitCall(method);
    }
  }

  void Adopt(const Fd& socket, const Peer& peer) {
    Fd numbered = numbers_.Assign(socket, peer, loop_.Now());
    if (numbered) {
      grpc::AddInsecureChannelFromFd(server_.get(), numbered.Release());
    } else {
      Log(Severity::kWarning, "dropping a connection: the daemon has no file descriptors left");
    }
  }

  void Close() {
    closing_ = true;
    // It waits for calls to be destroyed, which happens on the loop. The grace lets last words out.
    loop_.RunOnWorker([this] { server_->Shutdown(std::chrono::system_clock::now() + 200ms); },
                      [this] { shut_down_ = true; });
  }

  bool IsFlushed() const { return open_.writes.Used() == 0; }
  bool IsClosed() const { return shut_down_ && open_.calls.Used() == 0; }

 private:
  void AwaitCall(int method) {
    const auto call = std::make_shared<GrpcCall>(loop_, open_);
    Completion* on_done = Tag([call](bool) { call->OnDone(); });
    call->context.AsyncNotifyWhenDone(on_done);
    service_.AwaitCall(method, *call, queue_, Tag([this, method, call, on_done](bool arrived) {
                         if (!arrived) {
                           // gRPC never reports the end of a call that did not begin.
                           delete on_done;
                           return;
                         }
                         if (!closing_) {
                           AwaitCall(method);
                         }
                         Serve(method, call);
                       }));
  }

  void Serve(int method, const std::shared_ptr<GrpcCall>& call) {
    const Peer* peer = PeerOf(*call);
    if (call->IsOver() || peer == nullptr || closing_) {
      call->TurnAway(MakeError(v1::REASON_SHUTTING_DOWN, "the connection is closing"));
      return;
    }
    grpc::Slice bytes;
    if (!call->request.TrySingleSlice(&bytes).ok()) {
      std::ignore = call->request.DumpToSingleSlice(&bytes);
    }
    call->request.Clear();
    call->Begin(*peer);
    router_.Dispatch(RawService::Descriptor().method(method)->name(), call,
                     {reinterpret_cast<const char*>(bytes.begin()), bytes.size()});
  }

  const Peer* PeerOf(const GrpcCall& call) const {
    const std::string name = call.context.peer();
    int number = 0;
    return name.starts_with("fd:") && absl::SimpleAtoi(name.substr(3), &number)
               ? numbers_.Find(number)
               : nullptr;
  }

  Loop& loop_;
  const Router& router_;
  GrpcCall::Tally open_;
  DescriptorNumbers numbers_;
  RawService service_;
  // The server must go before its queue.
  std::optional<CompletionThread> completions_;
  grpc::ServerCompletionQueue* queue_ = nullptr;
  std::unique_ptr<grpc::Server> server_;
  bool closing_ = false;
  bool shut_down_ = false;
};

GrpcServer::GrpcServer(Loop& loop, const Router& router)
    : state_(std::make_unique<State>(loop, router)) {}

GrpcServer::~GrpcServer() = default;

void GrpcServer::Adopt(const Fd& socket, const Peer& peer) {
  state_->Adopt(socket, peer);
}

bool GrpcServer::IsFlushed() const {
  return state_->IsFlushed();
}

void GrpcServer::Close() {
  state_->Close();
}

bool GrpcServer::IsClosed() const {
  return state_->IsClosed();
}

}  // namespace tensorlease::daemon
