package tensorlease;

import static java.util.concurrent.TimeUnit.SECONDS;
import static tensorlease.v1.TensorLeaseServiceGrpc.getOpenSessionMethod;

import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import tensorlease.v1.Holdings;
import tensorlease.v1.OpenSessionRequest;
import tensorlease.v1.OpenSessionResponse;
import tensorlease.v1.Reason;
import tensorlease.v1.SessionOpened;

/**
 * Keeps a session open across restarts of the daemon. It asks each new daemon to resume the
 * session, and opens a new one if the daemon does not know it.
 */
final class SessionKeeper {
  /** How long a daemon may take to open a session, as when systemd starts it on demand. */
  private static final Duration OPEN_WAIT = Duration.ofSeconds(30);

  /** How long a daemon has to answer a caller whose wait for it or for Triton is over. */
  static final Duration TIME_TO_ANSWER = Duration.ofSeconds(3);

  /** The sequences that the next daemon must not end, by the objects that stand for them. */
  final Map<Sequence, Holdings.OpenSequence> sequences = new ConcurrentHashMap<>();

  private final Connection connection;
  private final String name;
  private volatile Session session;
  private volatile Call<OpenSessionResponse> events;

  /** {@code wait} is null if the daemon must be up already. */
  SessionKeeper(Connection connection, String name, Deadline wait) {
    this.connection = connection;
    this.name = name;
    try {
      session =
          new Session(
              connection, wait == null ? open(Deadline.after(OPEN_WAIT)) : openWithin(wait));
    } catch (TensorLeaseException e) {
      connection.channel().shutdownNow();
      throw e;
    }
    Threads.BACKGROUND.execute(this::keep);
    tidy();
  }

  Session session() {
    return session;
  }

  synchronized void close() {
    session.end(new TensorLeaseException(Reason.REASON_SESSION_UNKNOWN, "the client is closed"));
    events.cancel();
    // The daemon keeps GPU memory until it is released, even after the session.
    session.cache.whenGpusAreFree(connection.channel()::shutdown);
  }

  private SessionOpened openWithin(Deadline wait) {
    while (true) {
      try {
        return open(wait.plus(TIME_TO_ANSWER));
      } catch (TensorLeaseException e) {
        if (!e.isRetryable() || wait.hasPassed()) {
          throw e;
        }
        Deadline.NEVER.pause("the daemon");
      }
    }
  }

  private SessionOpened open(Deadline deadline) {
    return open(OpenSessionRequest.newBuilder(), deadline);
  }

  private SessionOpened open(OpenSessionRequest.Builder request, Deadline deadline) {
    connection.channel().resetConnectBackoff();
    events = connection.start(getOpenSessionMethod(), request.setName(name).build());
    return events.only(deadline).getOpened();
  }

  private void keep() {
    while (!session.hasEnded()) {
      try {
        serve(events.only(Deadline.NEVER));
      } catch (TensorLeaseException e) {
        reopen(e);
      }
    }
    events.cancel();
  }

  private void serve(OpenSessionResponse event) {
    if (event.hasTrim()) {
      session.cache.noteShortage();
    } else if (event.hasLeasesLost()) {
      var why = new TensorLeaseException(event.getLeasesLost().getError());
      session.cache.lose(event.getLeasesLost().getLeaseIdsList(), why);
    }
  }

  private void tidy() {
    session.cache.tidy();
    if (!session.hasEnded()) {
      Threads.TIMER.schedule(this::tidy, 1, SECONDS);
    }
  }

  private void reopen(TensorLeaseException why) {
    boolean isForgotten = false;
    while (why.reason() != Reason.REASON_REVOKED && !session.hasEnded()) {
      String message = "no daemon has taken the place of the last one: " + why.getMessage();
      session.suspend(new TensorLeaseException(Reason.REASON_DAEMON_UNAVAILABLE, message));
      if (why.reason() == Reason.REASON_SESSION_UNKNOWN) {
        isForgotten = true;
      } else {
        Deadline.NEVER.pause("the next daemon");
      }
      try {
        if (isForgotten) {
          replace(open(Deadline.after(OPEN_WAIT)));
        } else {
          resume();
        }
        return;
      } catch (TensorLeaseException e) {
        why = e;
      }
    }
    session.end(why);
  }

  private void resume() {
    Set<Long> held = session.cache.listForResuming();
    var request = OpenSessionRequest.newBuilder().setResume(session.token);
    request.getKeepBuilder().addAllLeaseIds(held).addAllSequences(List.copyOf(sequences.values()));
    open(request, Deadline.after(OPEN_WAIT)).getLeaseIdsList().forEach(held::remove);
    session.cache.lose(held, lostInRestart());
    session.resume();
  }

  private synchronized void replace(SessionOpened opened) {
    Session old = session;
    if (!old.hasEnded()) {
      session = new Session(connection, opened);
      old.end(lostInRestart());
    }
  }

  private static TensorLeaseException lostInRestart() {
    return new TensorLeaseException(
        Reason.REASON_LEASE_LOST,
        "this lease did not survive a restart of the daemon. Close it and lease anew.");
  }
}
