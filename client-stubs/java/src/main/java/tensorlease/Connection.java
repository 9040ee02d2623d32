package tensorlease;

import io.grpc.CallOptions;
import io.grpc.ClientCall;
import io.grpc.Context;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.ManagedChannel;
import io.grpc.ManagedChannelBuilder;
import io.grpc.MethodDescriptor;
import io.grpc.netty.shaded.io.grpc.netty.NettyChannelBuilder;
import io.grpc.netty.shaded.io.netty.channel.ChannelOption;
import java.nio.file.Path;
import java.time.Duration;
import java.util.concurrent.Executor;
import java.util.concurrent.atomic.AtomicLong;

/** The gRPC channel to the daemon's socket, whichever daemon is behind it. */
record Connection(
    ManagedChannel channel,
    Path socket,
    Duration reconnectWait,
    CallLimit callLimit,
    AtomicLong numbers) {
  /** A {@link Call} only queues its responses, so it needs no other thread. */
  private static final CallOptions DIRECT =
      CallOptions.DEFAULT.withExecutor((Executor) Runnable::run);

  static Connection at(Path socket, Duration reconnectWait) {
    String target = "unix://" + socket.toUri().getRawPath();
    ManagedChannelBuilder<?> builder =
        Grpc.newChannelBuilder(target, InsecureChannelCredentials.create())
            .overrideAuthority("localhost")
            // Outputs that have no room come inline, whatever their size.
            .maxInboundMessageSize(Integer.MAX_VALUE);
    if (builder instanceof NettyChannelBuilder netty) {
      // A Unix socket has no such option, and Netty would warn of that at every connection.
      netty.withOption(ChannelOption.SO_KEEPALIVE, null);
    }
    return new Connection(
        builder.build(), socket, reconnectWait, new CallLimit(), new AtomicLong());
  }

  <Q, R> Call<R> start(MethodDescriptor<Q, R> method, Q request) {
    // If the caller is a gRPC server, the end of its context must not cancel our clean-up.
    Context previous = Context.ROOT.attach();
    try {
      ClientCall<Q, R> call = channel.newCall(method, DIRECT);
      return Call.start(call, request, socket);
    } finally {
      Context.ROOT.detach(previous);
    }
  }
}
