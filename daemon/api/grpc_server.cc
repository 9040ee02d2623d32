#include "api/grpc_server.h"

#include <absl/strings/numbers.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>

#include <limits>
#include <vector>

#include "api/descriptor_numbers.h"
#include "api/grpc_call.h"
#include "api/health.h"
#include "base/completion_thread.h"
#include "base/log.h"
#include "broker/account.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kTritonService = "/inference.GRPCInferenceService/";
constexpr std::string_view kHealthService = "/grpc.health.v1.Health/";

std::vector<std::string> InferencePaths() {
  const google::protobuf::ServiceDescriptor& ours = *v1::Error::descriptor()->file()->service(0);
  // Reflection names a service after its last method.
  std::vector<std::string> paths = {fmt::format("{}ModelInfer", kTritonService)};
  for (int index = 0; index < ours.method_count(); ++index) {
    paths.push_back(fmt::format("/{}/{}", ours.full_name(), ours.method(index)->name()));
  }
  return paths;
}

std::vector<std::string> HealthPaths() {
  return {fmt::format("{}Check", kHealthService), fmt::format("{}Watch", kHealthService)};
}

// Declares methods with bytes for their messages, as generated code would with types. gRPC's
// generic service takes all others, but reflection does not list it, and its calls arrive without
// their request, which costs another hand-off.
class RawService final : public grpc::Service {
 public:
  explicit RawService(std::vector<std::string> paths) : paths_(std::move(paths)) {
    for (int method = 0; method < Count(); ++method) {
      AddMethod(new grpc::internal::RpcServiceMethod(
          Path(method).c_str(), grpc::internal::RpcMethod::SERVER_STREAMING, nullptr));
      MarkMethodRaw(method);
    }
  }

  int Count() const { return static_cast<int>(paths_.size()); }
  const std::string& Path(int method) const { return paths_.at(method); }

  void AwaitCall(int method, GrpcCall& call, grpc::ServerCompletionQueue* queue, void* tag) {
    RequestAsyncServerStreaming(method, &call.context, &call.request, &call.writer, queue, queue,
                                tag);
  }

 private:
  std::vector<std::string> paths_;
};

// Without a service, it stands for every method that none declares.
struct RawMethod {
  RawService* service = nullptr;
  int index = 0;
};

}  // namespace

class GrpcServer::State {
 public:
  State(Loop& loop, CompletionThread& completions, const Router& router, TritonApi& triton_api)
      : loop_(loop), router_(router), triton_api_(triton_api), queue_(completions.Queue()) {
    // The plugin adds itself to every builder when its library is loaded. This keeps that linked.
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder& builder = completions.Builder();
    // As Triton has it. gRPC has no limit for one service alone.
    builder.SetMaxReceiveMessageSize(std::numeric_limits<int>::max());
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxOpenCalls);
    // No ResourceQuota: to keep to one, gRPC cancels calls of any client, sessions included.
    builder.RegisterService(&inference_);
    builder.RegisterService(&health_);
    builder.RegisterAsyncGenericService(&other_methods_);
    server_ = builder.BuildAndStart();
    Expect(server_ != nullptr, "a gRPC server with no ports starts");
    AwaitCall({});
    for (RawService* service : {&inference_, &health_}) {
      for (int index = 0; index < service->Count(); ++index) {
        AwaitCall({service, index});
      }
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
  void AwaitCall(RawMethod method) {
    const auto call = std::make_shared<GrpcCall>(loop_, open_);
    Completion* on_done = Tag([call](bool) { call->OnDone(); });
    call->context.AsyncNotifyWhenDone(on_done);
    Completion* on_arrival = Tag([this, method, call, on_done](bool arrived) {
      if (!arrived) {
        // gRPC never reports the end of a call that did not begin.
        delete on_done;
        return;
      }
      if (!closing_) {
        AwaitCall(method);
      }
      Serve(method, call);
    });
    if (method.service == nullptr) {
      other_methods_.RequestCall(&call->context, &call->writer, queue_, queue_, on_arrival);
    } else {
      method.service->AwaitCall(method.index, *call, queue_, on_arrival);
    }
  }

  void Serve(RawMethod method, const std::shared_ptr<GrpcCall>& call) {
    const Peer* peer = PeerOf(*call);
    if (call->IsOver() || peer == nullptr || closing_) {
      call->TurnAway(MakeError(v1::REASON_SHUTTING_DOWN, "the connection is closing"));
      return;
    }
    call->Begin(*peer);
    if (method.service == nullptr) {
      ServeOther(call);
      return;
    }
    const std::string& path = method.service->Path(method.index);
    const std::string name = path.substr(path.rfind('/') + 1);
    call->TakeRequest([&](std::string_view request) {
      if (path.starts_with(kTritonService)) {
        triton_api_.Serve(name, call, request);
      } else if (path.starts_with(kHealthService)) {
        ServeHealth(name, *call, request);
      } else {
        router_.Dispatch(name, call, request);
      }
    });
  }

  void ServeOther(const std::shared_ptr<GrpcCall>& call) {
    const std::string& path = call->context.method();
    if (path.starts_with(kTritonService)) {
      triton_api_.Serve(path.substr(kTritonService.size()), call);
    } else {
      call->TurnAway(
          MakeError(v1::REASON_METHOD_UNKNOWN, fmt::format("there is no method {}", Quoted(path))));
    }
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
  TritonApi& triton_api_;
  GrpcCall::Tally open_;
  DescriptorNumbers numbers_;
  RawService inference_{InferencePaths()};
  RawService health_{HealthPaths()};
  grpc::AsyncGenericService other_methods_;
  grpc::ServerCompletionQueue* queue_;
  std::unique_ptr<grpc::Server> server_;
  bool closing_ = false;
  bool shut_down_ = false;
};

GrpcServer::GrpcServer(Loop& loop, CompletionThread& completions, const Router& router,
                       TritonApi& triton_api)
    : state_(std::make_unique<State>(loop, completions, router, triton_api)) {}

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
