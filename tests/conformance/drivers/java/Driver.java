import static com.google.gson.FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES;
import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.ByteBuffer;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Future;
import java.util.function.Supplier;
import java.util.stream.Stream;
import tensorlease.Client;
import tensorlease.Lease;
import tensorlease.Model;
import tensorlease.Options;
import tensorlease.Pool;
import tensorlease.Result;
import tensorlease.ResultStream;
import tensorlease.Sequence;
import tensorlease.Tensor;
import tensorlease.TensorLeaseException;

/** Turns the conformance suite's commands into calls of the Java client. */
final class Driver {
  private static final Map<String, Object> NOTHING = Map.of();

  private final Gson gson =
      new GsonBuilder().setFieldNamingPolicy(LOWER_CASE_WITH_UNDERSCORES).create();
  private final PrintStream replies = new PrintStream(System.out, true, UTF_8);
  private final Map<String, Object> objects = new ConcurrentHashMap<>();
  private final Map<Long, Future<Result>> running = new ConcurrentHashMap<>();

  public static void main(String[] arguments) throws IOException {
    Driver driver = new Driver();
    try (var lines = new BufferedReader(new InputStreamReader(System.in, UTF_8))) {
      lines.lines().forEach(line -> driver.start(driver.gson.fromJson(line, Command.class)));
    }
  }

  private void start(Command command) {
    Thread thread = new Thread(answering(command));
    thread.setDaemon(true);
    thread.start();
  }

  /** What can be cancelled is begun at once, since its {@code cancel} may be the next line. */
  private Runnable answering(Command command) {
    if (command.times() != null) {
      var cancellation = new CompletableFuture<Result>();
      running.put(command.id(), cancellation);
      return () -> {
        reply(command, () -> repeat(command, cancellation));
        running.remove(command.id());
      };
    }
    if (!command.op().equals("infer") && !command.op().equals("run")) {
      return () -> reply(command, () -> run(command));
    }
    Object target = objects.get(command.on());
    CompletableFuture<Result> result =
        target instanceof Model model
            ? model.inferAsync(command.tensors(), command.toOptions())
            : ((Lease) target).inferAsync(command.toOptions());
    running.put(command.id(), result);
    return () -> {
      reply(command, () -> Replies.result(result.join()));
      running.remove(command.id());
    };
  }

  private Map<String, Object> repeat(Command command, CompletableFuture<?> cancellation) {
    Object target = objects.get(command.on());
    Map<String, Tensor> inputs = command.tensors();
    Options options = command.toOptions();
    Supplier<CompletableFuture<Result>> call =
        target instanceof Model model
            ? () -> model.inferAsync(inputs, options)
            : () -> ((Sequence) target).stepAsync(inputs, options);
    var calls = Stream.generate(call).limit(command.times()).toList();
    cancellation.whenComplete((result, failure) -> calls.forEach(each -> each.cancel(true)));
    var results = calls.stream().map(each -> attempt(() -> Replies.result(each.join())));
    return Map.of("results", results.toList());
  }

  private void reply(Command command, Callable<Map<String, Object>> work) {
    Map<String, Object> reply = new HashMap<>(attempt(work));
    reply.put("id", command.id());
    replies.println(gson.toJson(reply));
  }

  private static Map<String, Object> attempt(Callable<Map<String, Object>> work) {
    try {
      return work.call();
    } catch (Exception e) {
      Throwable cause = e instanceof CompletionException ? e.getCause() : e;
      String reason = cause instanceof CancellationException ? "CANCELLED" : "OTHER";
      return Map.of(
          "error",
          cause instanceof TensorLeaseException error
              ? Replies.error(error)
              : Map.of("reason", reason, "message", cause.toString()));
    }
  }

  private Map<String, Object> run(Command command) throws Exception {
    Object target = command.on() == null ? null : objects.get(command.on());
    if (command.as() != null) {
      objects.put(command.as(), make(command, target));
      return NOTHING;
    }
    switch (command.op()) {
      case "close" -> ((AutoCloseable) target).close();
      case "write" -> command.tensors().forEach(((Lease) target)::write);
      case "cancel" ->
          running.getOrDefault(command.target(), new CompletableFuture<>()).cancel(true);
      default -> {
        return ask(command, target);
      }
    }
    return NOTHING;
  }

  private static Object make(Command command, Object target) {
    return switch (command.op()) {
      case "connect" -> connect(command);
      case "model" -> ((Client) target).model(command.name(), command.versionOrAny());
      case "lease" -> ((Model) target).lease(command.toLayout());
      case "pool" -> ((Model) target).pool(command.size(), command.toLayout());
      case "view" -> ((Lease) target).input(command.name());
      case "stream" -> ((Model) target).stream(command.tensors(), command.toOptions());
      case "acquire" ->
          command.timeoutMs() == null
              ? ((Pool) target).acquireAsync().join()
              : ((Pool) target).acquire(Duration.ofMillis(command.timeoutMs()));
      case "sequence" -> sequence(command, (Model) target);
      default -> throw new IllegalArgumentException(command.op());
    };
  }

  private Map<String, Object> ask(Command command, Object target) {
    return switch (command.op()) {
      case "describe" -> Replies.description(((Model) target).describe());
      case "step" -> Replies.result(step(command, (Sequence) target));
      case "next" -> {
        ResultStream stream = (ResultStream) target;
        yield stream.hasNext() ? Replies.result(stream.next()) : Map.of("done", true);
      }
      case "gpu_handle" -> {
        var info = ((Lease) target).info();
        String handle = HexFormat.of().formatHex(info.getCudaIpcHandle().toByteArray());
        yield Map.of("handle", handle, "device", info.getDevice());
      }
      case "peek" -> {
        int[] values = new int[((ByteBuffer) target).remaining() / Integer.BYTES];
        ((ByteBuffer) target).asIntBuffer().get(values);
        yield Map.of("values", values);
      }
      default -> throw new IllegalArgumentException(command.op());
    };
  }

  private static Sequence sequence(Command command, Model model) {
    var id = command.sequenceId();
    if (id == null) {
      return model.sequence();
    }
    if (!command.shared()) {
      return id.isString() ? model.sequence(id.getAsString()) : model.sequence(id.getAsLong());
    }
    boolean start = command.start() == null || command.start();
    return id.isString()
        ? model.sharedSequence(id.getAsString(), start)
        : model.sharedSequence(id.getAsLong(), start);
  }

  private Result step(Command command, Sequence sequence) {
    return command.lease() == null
        ? sequence.step(command.tensors(), command.toOptions())
        : sequence.step((Lease) objects.get(command.lease()), command.toOptions());
  }

  private static Client connect(Command command) {
    Client.Builder builder = Client.builder();
    if (command.socket() != null) {
      builder.socket(Path.of(command.socket()));
    }
    if (command.name() != null) {
      builder.name(command.name());
    }
    if (command.waitMs() != null) {
      builder.waitUpTo(Duration.ofMillis(command.waitMs()));
    }
    return builder.connect();
  }
}
