import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertTrue;
import static tensorlease.v1.Reason.REASON_SEQUENCE_STEP_MISSED;
import static tensorlease.v1.Reason.REASON_TENSOR_MISMATCH;
import static tensorlease.v1.Reason.REASON_TIMEOUT;

import java.util.Map;
import java.util.stream.Stream;
import org.junit.Test;
import tensorlease.Model;
import tensorlease.Result;
import tensorlease.Sequence;
import tensorlease.Tensor;

/** No step is skipped, however steps are submitted or given up. */
public final class SequenceTest extends WithClient {
  private static final Map<String, Tensor> WRONG = Map.of("INPUT0", Tensor.of(new float[1]));

  private final Model sums = client.model("running_sums");

  @Test
  public void stepsWaitWithoutThreads() throws Exception {
    try (Sequence sequence = sums.sequence();
        Gate gate = new Gate()) {
      int threads = Thread.activeCount();
      sequence.stepAsync(ONE, gate.options());
      var steps = Stream.generate(() -> sequence.stepAsync(ONE, PLAIN)).limit(200).toList();
      assertTrue(Thread.activeCount() < threads + 50);
      gate.open();
      assertEquals(201, sum(steps.get(199).get()));
    }
  }

  @Test
  public void refusedFuturesFailTheStepsAfterThem() throws Exception {
    try (Sequence sequence = sums.sequence()) {
      sequence.step(ONE);
      assertFails(REASON_TENSOR_MISMATCH, sequence.stepAsync(WRONG, PLAIN));
      assertFails(REASON_SEQUENCE_STEP_MISSED, sequence.stepAsync(ONE, PLAIN));
      assertFails(REASON_SEQUENCE_STEP_MISSED, () -> sequence.step(ONE, PLAIN.lastStep()));
    }
    waitUntil(() -> session().getSequences() == 0);
  }

  @Test
  public void stepsGivenUpInTheQueueFailOnlyThoseAfterThem() throws Exception {
    for (boolean isCancelled : new boolean[] {false, true}) {
      try (Sequence sequence = sums.sequence();
          Gate gate = new Gate()) {
        sequence.stepAsync(ONE, gate.options());
        final var earlier = sequence.stepAsync(ONE, PLAIN);
        if (isCancelled) {
          sequence.stepAsync(ONE, PLAIN).cancel(true);
        } else {
          assertFails(REASON_TIMEOUT, () -> sequence.step(ONE, HASTY));
        }
        var later = sequence.stepAsync(ONE, PLAIN);
        gate.open();
        assertEquals(2, sum(earlier.get()));
        assertFails(REASON_SEQUENCE_STEP_MISSED, later);
      }
    }
  }

  @Test
  public void stepsGoOnAfterAnAbandonedOneOnlyIfItRan() throws Exception {
    try (Sequence sequence = sums.sequence();
        Gate gate = new Gate()) {
      var running = sequence.stepAsync(ONE, gate.options());
      gate.waitForArrival();
      running.cancel(true);
      gate.open();
      assertEquals(2, sum(sequence.step(ONE)));
    }
    try (Sequence sequence = sums.sequence();
        Gate gate = new Gate()) {
      var running = sequence.stepAsync(ONE, gate.options());
      gate.waitForArrival();
      running.cancel(true);
      // This one waits in the daemon, so the client cannot know that it will never run.
      var queued = sequence.stepAsync(ONE, PLAIN);
      waitUntil(() -> session().getInFlight() == 2);
      queued.cancel(true);
      waitUntil(() -> session().getInFlight() == 1);
      gate.open();
      assertFails(REASON_SEQUENCE_STEP_MISSED, () -> sequence.step(ONE));
    }
  }

  private static int sum(Result result) {
    return result.get("OUTPUT0").toInts()[0];
  }
}
