#include "upstream/grpc/client.h"

#include <grpcpp/completion_queue.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>

namespace tensorlease::daemon {
namespace {

// Runs on the loop when an operation completes, with whether it succeeded.
using Completion = Function<void(bool)>;

// The tag to start an operation with. It deletes itself when it has run.
Completion* Tag(Completion completion) {
  return new Completion(std::move(completion));
}

// Brings gRPC's completions to the loop, so that code which uses gRPC needs no locks either.
void RelayCompletions(grpc::CompletionQueue* queue, Loop* loop) {
  void* tag = nullptr;
  bool succeeded = false;
  while (queue->Next(&tag, &succeeded)) {
    loop->Post([completion = std::unique_ptr<Completion>(static_cast<Completion*>(tag)),
                succeeded] { (*completion)(succeeded); });
  }
}

std::shared_ptr<grpc::Channel> Connect(const UpstreamConfig& config, bool is_bounded = false) {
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
  if (is_bounded) {
    // Triton may write this far ahead of the reader, and then waits. Probing would grow the window.
    constexpr int kWindowBytes = 4096;
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    arguments.SetInt(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kWindowBytes);
  }
  const TlsConfig& tls = config.tls;
  if (!tls.enabled) {
    return grpc::CreateCustomChannel(config.address, grpc::InsecureChannelCredentials(), arguments);
  }
  if (!tls.server_name.empty()) {
    arguments.SetSslTargetNameOverride(tls.server_name);
  }
  const auto credentials = grpc::SslCredentials({.pem_root_certs = tls.ca_pem,
                                                 .pem_private_key = tls.key_pem,
                                                 .pem_cert_chain = tls.cert_pem});
  return grpc::CreateCustomChannel(config.address, credentials, arguments);
}

std::string PathOf(const std::string& method) {
  return "/inference.GRPCInferenceService/" + method;
}

}  // namespace

struct GrpcClient::OpenCall : Immovable {
  OpenCall(GrpcClient& owner, const Options& options) : client(owner) {
    for (const auto& [name, value] : options.headers) {
      if (!options.with_configured_headers || !client.config_.headers.contains(name)) {
        context.AddMetadata(name, value);
      }
    }
    if (options.with_configured_headers) {
      for (const auto& [name, header] : client.config_.headers) {
        context.AddMetadata(name, header.value);
      }
    }
    if (options.deadline) {
      context.set_deadline(std::chrono::system_clock::now() + *options.deadline);
    }
    client.open_calls_.insert(&context);
    if (client.closed_) {
      context.TryCancel();
    }
  }
  ~OpenCall() { client.open_calls_.erase(&context); }

  GrpcStatus Status() const {
    return {.code = status.error_code(), .text = status.error_message()};
  }

  GrpcClient& client;
  grpc::ClientContext context;
  grpc::Status status;
  grpc::ByteBuffer received;
};

class GrpcClient::Stream final : public GrpcStream, public std::enable_shared_from_this<Stream> {
 public:
  Stream(GrpcClient& client, const std::string& method, const Options& options)
      : call_(client, options) {
    // Corked, the headers go out with the message, and starting needs no completion of its own.
    call_.context.set_initial_metadata_corked(true);
    stream_ = grpc::GenericStub(client.bounded_)
                  .PrepareCall(&call_.context, PathOf(method), client.completions_.get());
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
                                           bool) mutable { done(self->call_.Status()); }));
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

GrpcClient::GrpcClient(Loop& loop, UpstreamConfig config)
    : loop_(loop),
      config_(std::move(config)),
      control_(Connect(config_)),
      completions_(std::make_unique<grpc::CompletionQueue>()),
      relay_(RelayCompletions, completions_.get(), &loop) {
  Reconnect();
}

// The relay then ends, once the operations that are under way have.
GrpcClient::~GrpcClient() {
  completions_->Shutdown();
}

Task GrpcClient::Exchange(const std::string& method, const GrpcMessage& request,
                          const Options& options, OnReply done, Function<void(Task read)> ready) {
  const auto call = std::make_shared<OpenCall>(*this, options);
  const auto& for_inference = ready ? bounded_ : inference_;
  const auto& channel = options.inference ? for_inference : control_;
  // The reader lives in the call's own arena.
  auto* reader =
      grpc::GenericStub(channel)
          .PrepareUnaryCall(&call->context, PathOf(method), request.ToBuffer(), completions_.get())
          .release();
  reader->StartCall();
  auto finished = [call, channel = options.inference ? channel : nullptr,
                   done = std::move(done)](bool) mutable {
    GrpcStatus status = call->Status();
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
  return IfAlive(std::weak_ptr(call), [](OpenCall& open) { open.context.TryCancel(); });
}

std::shared_ptr<GrpcStream> GrpcClient::OpenStream(const std::string& method,
                                                   const Options& options) {
  return std::make_shared<Stream>(*this, method, options);
}

void GrpcClient::Reconnect() {
  inference_ = Connect(config_);
  bounded_ = Connect(config_, /*is_bounded=*/true);
}

void GrpcClient::Close() {
  closed_ = true;
  for (grpc::ClientContext* context : open_calls_) {
    context->TryCancel();
  }
}

}  // namespace tensorlease::daemon
