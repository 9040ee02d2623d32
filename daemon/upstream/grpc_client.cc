#include "upstream/grpc_client.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <malloc.h>

#include <set>

#include "base/completion_thread.h"

namespace tensorlease::daemon {
namespace {

using Message = GrpcClient::Message;
using Stub = grpc::TemplatedGenericStub<Message, Message>;

enum class Flow : uint8_t { kFree, kBounded };

Stub Connect(const std::string& address, Flow flow = Flow::kFree) {
  constexpr int kBackoffMs = 100;
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // A model's error, traceback and all, comes in a trailer.
  arguments.SetInt(GRPC_ARG_MAX_METADATA_SIZE, 16 << 20);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, kBackoffMs);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, kBackoffMs);
  // Triton is on this host, whatever http_proxy says; and only the broker may send twice.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Probing grows the window, and with it what is buffered for a reader that has stalled.
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, flow == Flow::kFree ? 1 : 0);
  return Stub(grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
}

std::string PathOf(const char* method) {
  return std::string("/inference.GRPCInferenceService/") + method;
}

Reply<> ToReply(const grpc::Status& status) {
  if (status.ok()) {
    return {};
  }
  return tl::unexpected(UpstreamFault::FromGrpc(status.error_code(), status.error_message()));
}

// A large reply comes in many small pieces, which malloc would keep for good.
void TrimHeapAfter(const Message& reply, Scheduler& scheduler) {
  constexpr size_t kLargeBytes = size_t{32} << 20;
  if (reply.ByteSizeLong() > kLargeBytes) {
    scheduler.RunOnWorker([] { malloc_trim(0); }, [] {});
  }
}

// The calls that are open, so that all can be cancelled.
struct OpenCalls {
  std::set<grpc::ClientContext*> contexts;
  bool closed = false;
};

struct OpenCall {
  OpenCall(OpenCalls& all, const Headers& headers) : calls(all) {
    for (const auto& [name, value] : headers) {
      context.AddMetadata(name, value);
    }
    calls.contexts.insert(&context);
    if (calls.closed) {
      context.TryCancel();
    }
  }
  OpenCall(const OpenCall&) = delete;
  OpenCall& operator=(const OpenCall&) = delete;
  ~OpenCall() { calls.contexts.erase(&context); }

  OpenCalls& calls;
  grpc::ClientContext context;
  grpc::Status status;
};

class Stream final : public GrpcStream, public std::enable_shared_from_this<Stream> {
 public:
  Stream(OpenCalls& calls, const Headers& headers) : call_(calls, headers) {}

  void Start(Stub& stub, const char* method, const Message& request, grpc::CompletionQueue* queue) {
    // Corked, the headers go out with the message, and starting needs no completion of its own.
    call_.context.set_initial_metadata_corked(true);
    stream_ = stub.PrepareCall(&call_.context, PathOf(method), queue);
    stream_->StartCall(nullptr);
    stream_->Write(request, Tag([self = shared_from_this()](bool) {
                     self->written_ = true;
                     self->CloseWritesIfDue();
                   }));
  }

  void Read(Message& into, Function<void(bool)> done) override {
    stream_->Read(&into, Tag([self = shared_from_this(),
                              done = std::move(done)](bool read) mutable { done(read); }));
  }

  void CloseWrites() override {
    close_due_ = true;
    CloseWritesIfDue();
  }

  void Cancel() override { call_.context.TryCancel(); }

  void Finish(Function<void(Reply<>)> done) override {
    stream_->Finish(&call_.status, Tag([self = shared_from_this(), done = std::move(done)](
                                           bool) mutable { done(ToReply(self->call_.status)); }));
  }

 private:
  // gRPC allows one write at a time, and closing counts as one.
  void CloseWritesIfDue() {
    if (written_ && std::exchange(close_due_, false)) {
      stream_->WritesDone(Tag([self = shared_from_this()](bool) {}));
    }
  }

  OpenCall call_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Message, Message>> stream_;
  bool written_ = false;
  bool close_due_ = false;
};

}  // namespace

struct GrpcClient::State {
  Scheduler& scheduler;
  std::string address;
  Stub control = Connect(address);
  Stub inference = Connect(address);
  Stub streams = Connect(address, Flow::kBounded);
  OpenCalls calls;
  CompletionThread completions;
};

GrpcClient::GrpcClient(Loop& loop, const std::string& address)
    : state_(new State{.scheduler = loop,
                       .address = address,
                       .completions{loop, std::make_unique<grpc::CompletionQueue>()}}) {}

GrpcClient::~GrpcClient() = default;

Task GrpcClient::Start(const char* method, const Message& request, Message& response,
                       const Options& options, Function<void(Reply<>)> done) {
  const auto call = std::make_shared<OpenCall>(state_->calls, options.headers);
  if (options.deadline) {
    call->context.set_deadline(std::chrono::system_clock::now() + *options.deadline);
  }
  Stub& stub = options.inference ? state_->inference : state_->control;
  // The reader lives in the call's own arena.
  const auto reader =
      stub.PrepareUnaryCall(&call->context, PathOf(method), request, state_->completions.Queue());
  reader->StartCall();
  reader->Finish(&response, &call->status,
                 Tag([this, call, &response, done = std::move(done)](bool) mutable {
                   TrimHeapAfter(response, state_->scheduler);
                   done(ToReply(call->status));
                 }));
  return [weak = std::weak_ptr(call)] {
    if (const auto open = weak.lock()) {
      open->context.TryCancel();
    }
  };
}

std::shared_ptr<GrpcStream> GrpcClient::OpenStream(const char* method, const Message& request,
                                                   const Headers& headers) {
  const auto stream = std::make_shared<Stream>(state_->calls, headers);
  stream->Start(state_->streams, method, request, state_->completions.Queue());
  return stream;
}

void GrpcClient::Reconnect() {
  state_->inference = Connect(state_->address);
  state_->streams = Connect(state_->address, Flow::kBounded);
}

void GrpcClient::Close() {
  state_->calls.closed = true;
  for (grpc::ClientContext* context : state_->calls.contexts) {
    context->TryCancel();
  }
}

bool GrpcClient::Idle() const {
  return state_->calls.contexts.empty();
}

}  // namespace tensorlease::daemon
