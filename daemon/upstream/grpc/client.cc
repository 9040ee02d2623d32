#include "upstream/grpc/client.h"

#include <grpcpp/completion_queue.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <set>
#include <thread>

namespace tensorlease::daemon {
namespace {

using Stub = grpc::GenericStub;

enum class Flow : uint8_t { kFree, kBounded };

// Runs on the loop when an operation completes, with whether it succeeded.
using Completion = Function<void(bool)>;

// The tag to start an operation with. It deletes itself when it has run.
Completion* Tag(Completion completion) {
  return new Completion(std::move(completion));
}

// Brings gRPC's completions to the loop, so that code which uses gRPC needs no locks either.
class CompletionThread {
 public:
  explicit CompletionThread(Loop& loop) : thread_([this, &loop] { Relay(loop); }) {}
  CompletionThread(const CompletionThread&) = delete;
  CompletionThread& operator=(const CompletionThread&) = delete;
  // Waits for the operations that are under way.
  ~CompletionThread() { queue_.Shutdown(); }

  grpc::CompletionQueue* Queue() { return &queue_; }

 private:
  void Relay(Loop& loop) {
    void* tag = nullptr;
    bool succeeded = false;
    while (queue_.Next(&tag, &succeeded)) {
      loop.Post([completion = std::unique_ptr<Completion>(static_cast<Completion*>(tag)),
                 succeeded] { (*completion)(succeeded); });
    }
  }

  grpc::CompletionQueue queue_;
  std::jthread thread_;
};

std::shared_ptr<grpc::ChannelCredentials> CredentialsFor(const TlsConfig& tls) {
  if (!tls.enabled) {
    return grpc::InsecureChannelCredentials();
  }
  return grpc::SslCredentials({.pem_root_certs = tls.ca_pem,
                               .pem_private_key = tls.key_pem,
                               .pem_cert_chain = tls.cert_pem});
}

std::shared_ptr<grpc::Channel> Connect(const UpstreamConfig& config, Flow flow = Flow::kFree) {
  constexpr int kBackoffMs = 100;
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // A model's error, traceback and all, comes in a trailer.
  arguments.SetInt(GRPC_ARG_MAX_METADATA_SIZE, 16 << 20);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, kBackoffMs);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, kBackoffMs);
  // A restarted container may have a new address, and gRPC would not look for it for 30 seconds.
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  // Ignore http_proxy, and turn off gRPC's retries, because only the broker may resend a request.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  if (flow == Flow::kBounded) {
    // Probing would grow the window.
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    arguments.SetInt(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, GrpcStream::kWindowBytes);
  }
  if (config.tls.enabled && !config.tls.server_name.empty()) {
    arguments.SetSslTargetNameOverride(config.tls.server_name);
  }
  return grpc::CreateCustomChannel(config.address, CredentialsFor(config.tls), arguments);
}

std::string PathOf(const char* method) {
  return std::string("/inference.GRPCInferenceService/") + method;
}

GrpcStatus StatusOf(const grpc::Status& status) {
  return {.code = status.error_code(), .text = status.error_message()};
}

// The calls that are open, so that all can be cancelled.
struct OpenCalls {
  const UpstreamConfig& config;
  std::set<grpc::ClientContext*> contexts;
  bool closed = false;
};

struct OpenCall {
  OpenCall(OpenCalls& all, const GrpcClient::Options& options) : calls(all) {
    for (const auto& [name, value] : options.headers) {
      if (!options.with_configured_headers || !calls.config.headers.contains(name)) {
        context.AddMetadata(name, value);
      }
    }
    if (options.with_configured_headers) {
      for (const auto& [name, header] : calls.config.headers) {
        context.AddMetadata(name, header.value);
      }
    }
    if (options.deadline) {
      context.set_deadline(std::chrono::system_clock::now() + *options.deadline);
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
  grpc::ByteBuffer received;
};

class Stream final : public GrpcStream, public std::enable_shared_from_this<Stream> {
 public:
  Stream(OpenCalls& calls, const GrpcClient::Options& options) : call_(calls, options) {}

  void Start(Stub stub, const char* method, grpc::CompletionQueue* queue) {
    // Corked, the headers go out with the message, and starting needs no completion of its own.
    call_.context.set_initial_metadata_corked(true);
    stream_ = stub.PrepareCall(&call_.context, PathOf(method), queue);
    stream_->StartCall(nullptr);
  }

  void Write(const GrpcMessage& message, Function<void(bool)> done) override {
    written_ = false;
    stream_->Write(message.ToBuffer(),
                   Tag([self = shared_from_this(), done = std::move(done)](bool written) mutable {
                     self->written_ = true;
                     self->CloseWritesIfDue();
                     done(written);
                   }));
  }

  void Read(Function<void(std::optional<GrpcMessage>)> done) override {
    auto on_read = [self = shared_from_this(), done = std::move(done)](bool read) mutable {
      done(read ? std::optional(GrpcMessage(self->call_.received)) : std::nullopt);
    };
    stream_->Read(&call_.received, Tag(std::move(on_read)));
  }

  void CloseWrites() override {
    close_due_ = true;
    CloseWritesIfDue();
  }

  void Cancel() override { call_.context.TryCancel(); }

  void Finish(Function<void(GrpcStatus)> done) override {
    stream_->Finish(&call_.status, Tag([self = shared_from_this(), done = std::move(done)](
                                           bool) mutable { done(StatusOf(self->call_.status)); }));
  }

 private:
  // gRPC allows one write at a time, and closing counts as one.
  void CloseWritesIfDue() {
    if (written_ && std::exchange(close_due_, false)) {
      stream_->WritesDone(Tag([self = shared_from_this()](bool) {}));
    }
  }

  OpenCall call_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  bool written_ = false;
  bool close_due_ = false;
};

}  // namespace

struct GrpcClient::State {
  UpstreamConfig config;
  std::shared_ptr<grpc::Channel> control = Connect(config);
  std::shared_ptr<grpc::Channel> inference = Connect(config);
  std::shared_ptr<grpc::Channel> bounded = Connect(config, Flow::kBounded);
  OpenCalls calls = {.config = config};
  CompletionThread completions;
};

GrpcClient::GrpcClient(Loop& loop, const UpstreamConfig& config)
    : scheduler_(loop),
      state_(new State{.config = config, .completions = CompletionThread(loop)}) {}

GrpcClient::~GrpcClient() = default;

Task GrpcClient::Exchange(const char* method, const GrpcMessage& request, const Options& options,
                          Function<void(const GrpcStatus&, GrpcMessage)> done,
                          Function<void(Task read)> ready) {
  const auto call = std::make_shared<OpenCall>(state_->calls, options);
  const auto& for_inference = ready ? state_->bounded : state_->inference;
  const auto& channel = options.inference ? for_inference : state_->control;
  // The reader lives in the call's own arena.
  auto* reader = Stub(channel)
                     .PrepareUnaryCall(&call->context, PathOf(method), request.ToBuffer(),
                                       state_->completions.Queue())
                     .release();
  reader->StartCall();
  auto finished = [call, channel = options.inference ? channel : nullptr,
                   done = std::move(done)](bool) mutable {
    GrpcStatus status = StatusOf(call->status);
    status.is_connected = !status.IsOk() && channel != nullptr &&
                          channel->GetState(/*try_to_connect=*/false) == GRPC_CHANNEL_READY;
    done(status, GrpcMessage(call->received));
  };
  auto read = [call, reader, finished = std::move(finished)]() mutable {
    reader->Finish(&call->received, &call->status, Tag(std::move(finished)));
  };
  if (ready) {
    // Triton sends the headers together with the reply.
    reader->ReadInitialMetadata(Tag([ready = std::move(ready), read = std::move(read)](
                                        bool) mutable { ready(std::move(read)); }));
  } else {
    read();
  }
  return [weak = std::weak_ptr(call)] {
    if (const auto open = weak.lock()) {
      open->context.TryCancel();
    }
  };
}

std::shared_ptr<GrpcStream> GrpcClient::OpenStream(const char* method, const Options& options) {
  const auto stream = std::make_shared<Stream>(state_->calls, options);
  stream->Start(Stub(state_->bounded), method, state_->completions.Queue());
  return stream;
}

void GrpcClient::Reconnect() {
  state_->inference = Connect(state_->config);
  state_->bounded = Connect(state_->config, Flow::kBounded);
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
