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
 * <p>The client reconnects by itself, even while the program is idle. If the daemon was handed over
 * or killed, host leases and sequences keep working, and GPU leases fail with {@code LEASE_LOST}.
 * If it was stopped and started, clients, models and pools keep working, but leases fail with
 * {@code LEASE_LOST} and sequences with {@code SEQUENCE_LOST}.
 *
 * <p>A request that the daemon may have had fails with {@code DAEMON_UNAVAILABLE} and the outcome
 * {@code UNKNOWN}, and is never sent again. Any other call {@linkplain
 * tensorlease.Client.Builder#reconnectWait waits} for the next daemon. After an administrator has
 * revoked the session, every call fails with {@code REVOKED}.
 */
package tensorlease;
