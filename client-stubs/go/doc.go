// Package tensorlease is the client of the tensorlease daemon: inference on NVIDIA Triton through
// shared memory, with nothing to clean up after a crash. It needs 64-bit Linux, and no cgo.
//
// [Connect] gives a [Client], and that a [Model], which runs in one of these ways:
//
//   - [Model.Infer] copies tensors in and out, through memory that the client keeps warm.
//   - [Model.Lease] copies nothing: [Input] and [Output] are slices of the memory that Triton uses.
//   - [Model.Pool] keeps several leases for goroutines to take turns with.
//   - [Model.Sequence] is for stateful models, and [Model.Stream] for decoupled ones.
//
// [WithSplit] and [WithSplitLayout] take more rows than a model's max_batch_size, or none.
//
// # Deadlines and errors
//
// A context bounds each call. The daemon reports a request's timeout, with its outcome; a frozen
// one gets 50 ms more. Triton runs on with a request whose caller has given up. Its
// [Lease] can be written at once, and the next request waits for it within its own deadline.
//
// A client has a few thousand requests open at most. Others wait their turn, within their deadline.
//
// Every failure is an [*Error]. Test for its [Reason] with [errors.Is]:
//
//	if errors.Is(err, tensorlease.ErrOverloaded) { ... }
//
// # When the daemon restarts
//
// The client reconnects by itself. After a hand-over or a kill, its host leases and sequences go
// on. After a stop and a start, clients, models and pools work on, older leases fail with
// [ErrLeaseLost], and older sequences with [ErrSequenceLost].
//
// A request that the daemon may have had fails with [ErrDaemonUnavailable] and [OutcomeUnknown],
// and is never sent again. Any other call waits for the next daemon: see [WithReconnectWait].
//
// # Slices of shared memory
//
// A slice from a lease is good until that lease is closed. It then turns into zeroed, private
// memory: it never faults, and neither sees nor changes a later request. For this, leases are
// mapped within Go's heap, so they count towards its size and GOMEMLIMIT, and closing one makes
// as much work for the garbage collector as dropping a []byte of its size.
package tensorlease
