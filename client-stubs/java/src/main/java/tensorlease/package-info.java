/**
 * Zero-copy inference on NVIDIA Triton, through the tensorlease daemon. Start at {@link
 * tensorlease.Client}.
 *
 * <p>Calls block, and interrupting the thread cancels one. Each {@code Async} method makes the same
 * call without waiting, and cancelling its future cancels the call. Every failure is a {@link
 * tensorlease.TensorLeaseException}. Beyond about 3,000 calls at once, the rest wait their turn
 * within their timeouts.
 *
 * <h2>When the daemon restarts</h2>
 *
 * <p>The client reconnects by itself, also while the program is idle. After a hand-over or a kill
 * it resumes its session, with its host leases and sequences; GPU leases fail with {@code
 * LEASE_LOST}. After a stop and a start it has a new session: clients, models and pools work on,
 * older leases fail with {@code LEASE_LOST}, and sequences with {@code SEQUENCE_LOST}.
 *
 * <p>A request that the daemon may have had fails with {@code DAEMON_UNAVAILABLE} and the outcome
 * {@code UNKNOWN}, and is never sent again. Any other call {@linkplain
 * tensorlease.Client.Builder#reconnectWait waits} for the next daemon. After an administrator has
 * revoked the session, every call fails with {@code REVOKED}.
 */
package tensorlease;
