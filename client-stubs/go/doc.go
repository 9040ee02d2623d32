// Package tensorlease is the client of the tensorlease daemon: inference on NVIDIA Triton through
// shared memory, with nothing to clean up after a crash. It needs 64-bit Linux, and no cgo.
//
// [Connect] returns a [Client], which gives you a [Model]. Run that in one of these ways:
//
//   - [Model.Infer] copies tensors in and out, through a cached lease.
//   - [Model.Lease] copies nothing: [Input] and [Output] are slices of the memory that Triton uses.
//   - [Model.Pool] keeps several leases for goroutines to take turns with.
//   - [Model.Sequence] is for stateful models, and [Model.Stream] for decoupled ones.
//
// [WithSplit] and [WithSplitLayout] take more rows than a model's max_batch_size, or none.
//
// # Deadlines and errors
//
// A context limits each call. If the daemon is frozen, a request fails 50 ms after its deadline.
// Triton keeps running a request that timed out, but you can write to its [Lease] at once. The next
// request waits for the earlier one, within its own deadline.
//
// A client keeps at most a few thousand requests open for each model, and queues the rest.
//
// Every failure is an [*Error]. Test for its [Reason] with [errors.Is]:
//
//	if errors.Is(err, tensorlease.ErrOverloaded) { ... }
//
// # When the daemon restarts
//
// The client reconnects by itself. If the daemon was handed over or killed, host leases and
// sequences keep working. If it was stopped and started, clients, models and pools keep working,
// but leases fail with [ErrLeaseLost] and sequences with [ErrSequenceLost].
//
// A request that the old daemon may have received fails with [ErrDaemonUnavailable] and
// [OutcomeUnknown]. Other calls wait for the new daemon: see [WithReconnectWait].
//
// # Slices of shared memory
//
// A slice from a lease is valid until the lease is closed. It then becomes zeroed, private memory,
// so it never faults, and cannot see or change a later request. To allow this, leases are mapped
// inside Go's heap. They count towards GOMEMLIMIT, and closing one costs the garbage collector as
// much as dropping a []byte of its size.
package tensorlease
