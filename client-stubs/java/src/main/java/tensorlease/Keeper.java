package tensorlease;

import static java.util.concurrent.CompletableFuture.delayedExecutor;
import static java.util.concurrent.TimeUnit.SECONDS;
import static tensorlease.v1.TensorLeaseServiceGrpc.getOpenSessionMethod;

import java.time.Duration;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import java.util.concurrent.Executor;
import tensorlease.v1.OpenSessionRequest;
import tensorlease.v1.OpenSessionResponse;
import tensorlease.v1.Reason;
import tensorlease.v1.SessionOpened;

/**
 * Keeps a client in session, through one daemon after another. Each new daemon is asked to resume
 * the session. If it does not know it, another is opened.
 */
final class Keeper {
  /** How long a daemon may take to open a session, as when systemd starts it on demand. */
  private static final Duration OPENING = Duration.ofSeconds(30);

  /** How long a daemon has to answer a caller whose wait for it or for Triton is over. */
  static final Duration LEAST_WAIT = Duration.ofSeconds(1);

  private static final Executor IN_A_SECOND = delayedExecutor(1, SECONDS, Threads.BACKGROUND);

  private final Daemon daemon;
  private final String name;
  private volatile Session session;
  private volatile Call<OpenSessionResponse> events;

  /** {@code wait} is null if the daemon must be up already. */
  Keeper(Daemon daemon, String name, Deadline wait) {
    this.daemon = daemon;
    this.name = name;
    try {
      session = new Session(daemon, wait == null ? open("", OPENING) : openWithin(wait));
    } catch (TensorLeaseException e) {
      daemon.channel().shutdownNow();
      throw e;
    }
    Threads.BACKGROUND.execute(this::keep);
    IN_A_SECOND.execute(this::tidy);
  }

  Session session() {
    return session;
  }

  synchronized void close() {
    session.end(new TensorLeaseException(Reason.REASON_SESSION_UNKNOWN, "the client is closed"));
    events.cancel();
    // The daemon keeps GPU memory until it is released, even after the session.
    session.stock.whenGpusAreFree(daemon.channel()::shutdown);
  }

  private SessionOpened openWithin(Deadline wait) {
    while (true) {
      try {
        return open("", Duration.ofNanos(Math.max(wait.nanosLeft(), LEAST_WAIT.toNanos())));
      } catch (TensorLeaseException e) {
        if (!e.isRetryable() || wait.hasPassed()) {
          throw e;
        }
        Deadline.NEVER.pause("the daemon");
      }
    }
  }

  private SessionOpened open(String resume, Duration most) {
    daemon.channel().resetConnectBackoff();
    var request = OpenSessionRequest.newBuilder().setName(name).setResume(resume).build();
    events = daemon.start(getOpenSessionMethod(), request);
    return events.only(Deadline.after(most)).getOpened();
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
      session.stock.noteShortage();
    } else if (event.hasLeasesLost()) {
      var why = new TensorLeaseException(event.getLeasesLost().getError());
      session.stock.lose(event.getLeasesLost().getLeaseIdsList(), why);
    }
  }

  private void tidy() {
    session.stock.tidy();
    if (!session.hasEnded()) {
      IN_A_SECOND.execute(this::tidy);
    }
  }

  private void reopen(TensorLeaseException why) {
    Set<Long> held = session.stock.ids();
    String resume = session.token;
    while (why.reason() != Reason.REASON_REVOKED && !session.hasEnded()) {
      String message = "no daemon has taken the place of the last one: " + why.getMessage();
      session.suspend(new TensorLeaseException(Reason.REASON_DAEMON_UNAVAILABLE, message));
      if (why.reason() == Reason.REASON_SESSION_UNKNOWN) {
        resume = "";
      } else {
        Deadline.NEVER.pause("the next daemon");
      }
      try {
        goOnWith(open(resume, OPENING), held);
        return;
      } catch (TensorLeaseException e) {
        why = e;
      }
    }
    session.end(why);
  }

  private synchronized void goOnWith(SessionOpened opened, Set<Long> held) {
    Session old = session;
    var lost =
        new TensorLeaseException(
            Reason.REASON_LEASE_LOST,
            "this lease did not survive a restart of the daemon. Close it and lease anew.");
    if (opened.getSession().equals(old.token)) {
      opened.getLeaseIdsList().forEach(held::remove);
      old.stock.lose(held, lost);
      old.resume();
      // A thread may yet take up a lease that the last daemon granted it just before going.
      IN_A_SECOND.execute(() -> releaseStrays(old, opened.getLeaseIdsList()));
    } else if (!old.hasEnded()) {
      session = new Session(daemon, opened);
      old.end(lost);
    }
  }

  /** Leases that we do not know had their reply or their Release lost. */
  private static void releaseStrays(Session session, List<Long> surviving) {
    Set<Long> strays = new HashSet<>(surviving);
    strays.removeAll(session.stock.ids());
    strays.forEach(session::release);
  }
}
