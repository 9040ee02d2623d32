//go:build daemon

// No wrong answer and no hang. tests/go_client gives each of these a daemon with emulated GPUs, and
// a closed gate that holds a request inside the model.

package tensorlease_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	tl "github.com/tensorlease/tensorlease/client-stubs/go"
)

// moreThanAConnectionAllows is a number of calls.
const moreThanAConnectionAllows = 4500

var (
	gated = tl.WithParameter("gate", os.Getenv("GATE"))
	onGPU = []tl.LayoutOption{tl.WithShape("INPUT0", 4), tl.WithShape("OUTPUT0", 4), tl.WithMemory(tl.CUDAMemory, "")}
)

func awaitArrival(t *testing.T) {
	t.Helper()
	eventually(t, "a request is at the gate", func() bool {
		return len(must(os.ReadFile(filepath.Join(os.Getenv("GATE"), "arrivals")))) > 0
	})
}

func openGate() { os.Remove(filepath.Join(os.Getenv("GATE"), "closed")) }

func awaitInFlight(t *testing.T, client *tl.Client, count uint32) {
	t.Helper()
	eventually(t, "the requests are counted", func() bool { return status(client).Sessions[0].InFlight == count })
}

func within(t *testing.T, timeout time.Duration) context.Context {
	brief, cancel := context.WithTimeout(ctx, timeout)
	t.Cleanup(cancel)
	return brief
}

// start makes a call in the background, and returns the function that waits for it.
func start(call func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- call() }()
	return func() error { return <-done }
}

// cancelAfter cancels a call once reached has returned.
func cancelAfter(t *testing.T, reached func(*testing.T), call func(context.Context) error) {
	t.Helper()
	cancellable, cancel := context.WithCancel(ctx)
	wait := start(func() error { return call(cancellable) })
	reached(t)
	cancel()
	wantError(t, wait(), tl.ErrCancelled)
}

func abandonAtGate(t *testing.T, lease *tl.Lease) {
	t.Helper()
	cancelAfter(t, awaitArrival, func(ctx context.Context) error { return failureOf(lease.Infer(ctx, gated)) })
}

func failureOf[T any](_ T, err error) error { return err }

func wantValues[T comparable](t *testing.T, got []T, wanted ...T) {
	t.Helper()
	if !slices.Equal(got, wanted) {
		t.Errorf("wanted %v, got %v", wanted, got)
	}
}

func number(value int32) tl.Tensors { return tl.Tensors{"INPUT0": tl.NewTensor([]int32{value})} }

func outputOf(result *tl.Result, err error) []int32 {
	return must(tl.Output[int32](must(result, err), "OUTPUT0"))
}

func TestDaemonASourceMayLieInTheLease(t *testing.T) {
	_, model := connect(t, "identity_int32")
	lease := must(model.Lease(ctx, tl.WithShape("INPUT0", 4), tl.WithShape("OUTPUT0", 4)))
	input := must(tl.Input[int32](ctx, lease, "INPUT0"))
	copy(input, []int32{1, 2, 3, 4})
	wantError(t, lease.Write(ctx, "INPUT0", tl.NewTensor(input[1:])), nil)
	output := outputOf(lease.Infer(ctx))
	wantValues(t, output, 2, 3, 4)
	wantError(t, lease.Write(ctx, "INPUT0", tl.NewTensor(output[1:])), nil)
	wantValues(t, outputOf(lease.Infer(ctx)), 3, 4)

	// Simple inference takes warm memory, which no slice of an earlier lease reaches.
	large := must(model.Lease(ctx, tl.WithShape("INPUT0", 4096)))
	stale := must(tl.Input[int32](ctx, large, "INPUT0"))
	large.Close()
	stale[1], stale[2] = 5, 6
	wantValues(t, outputOf(model.Infer(ctx, tl.Tensors{"INPUT0": tl.NewTensor(stale[1:])}))[:3], 5, 6, 0)
}

func TestDaemonKeptSlicesReachTheModelButNotAnAbandonedRequest(t *testing.T) {
	_, model := connect(t, "slow")
	lease := must(model.Lease(ctx))
	before := must(tl.Input[int32](ctx, lease, "INPUT0"))
	copy(before, []int32{1, 2, 3, 4})
	abandonAtGate(t, lease)

	during := must(tl.Input[int32](ctx, lease, "INPUT0"))
	before[0], during[1] = 10, 20
	wantError(t, failureOf(lease.Infer(within(t, 50*time.Millisecond))), tl.ErrTimeout)
	room := lease.Layout().Inputs["INPUT0"]
	shared := must(os.ReadFile(room.Path))[room.Offset:]
	wantValues(t, []byte{shared[0], shared[4]}, 1, 2)

	openGate()
	wantValues(t, outputOf(lease.Infer(ctx)), 10, 20, 3, 4)
	before[2], during[3] = 30, 40
	wantValues(t, outputOf(lease.Infer(ctx)), 10, 20, 30, 40)
}

func TestDaemonEveryCallKeepsItsDeadlineWhileTheDaemonIsStopped(t *testing.T) {
	client, model := connect(t, "bytes_on_gpu")
	lease, pool := must(model.Lease(ctx, onGPU...)), must(model.Pool(ctx, 1, onGPU...))
	must(pool.Acquire(ctx)).Close()
	daemon := int(status(client).Pid)
	wantError(t, syscall.Kill(daemon, syscall.SIGSTOP), nil)
	defer syscall.Kill(daemon, syscall.SIGCONT)
	brief := func() context.Context { return within(t, 50*time.Millisecond) }
	eventually(t, "the daemon has stopped", func() bool { return client.Ready(brief(), "", "") != nil })

	for _, err := range []error{
		failureOf(tl.Connect(brief())),
		failureOf(model.Describe(brief())),
		failureOf(model.Lease(brief(), onGPU...)),
		failureOf(pool.Acquire(brief())),
		client.WaitForReady(brief(), "", ""),
		lease.Write(brief(), "INPUT0", tl.NewTensor([]byte{1})),
		lease.Settle(brief()),
	} {
		wantError(t, err, tl.ErrTimeout)
	}
}

func TestDaemonAQueuedStepThatDidNotRunFailsTheLaterOnes(t *testing.T) {
	client, model := connect(t, "running_sums")
	sequence := model.Sequence()
	first := start(func() error { return failureOf(sequence.Infer(ctx, number(1), gated)) })
	awaitArrival(t)
	wantError(t, failureOf(sequence.Infer(within(t, 20*time.Millisecond), number(1))), tl.ErrTimeout)
	openGate()
	wantError(t, first(), nil)
	for range 2 {
		wantError(t, failureOf(sequence.Infer(ctx, number(1))), tl.ErrSequenceStepMissed)
	}
	wantError(t, sequence.Close(), nil)
	eventually(t, "the sequence is ended", func() bool { return status(client).Sessions[0].Sequences == 0 })
}

func TestDaemonAStreamsLoopMayTakeTheNextStep(t *testing.T) {
	_, model := connect(t, "repeat_in_sequence")
	sequence, once := model.Sequence(), tl.Tensors{"COUNT": tl.NewTensor([]int32{1})}
	parts := 0
	for _, err := range sequence.Stream(ctx, once) {
		wantError(t, err, nil)
		for _, err := range sequence.Stream(ctx, once, tl.LastStep()) {
			wantError(t, err, nil)
			parts++
		}
	}
	wantValues(t, []int{parts}, 1)
}

func TestDaemonEveryWayOfLeavingAStreamStopsTheModel(t *testing.T) {
	client, model := connect(t, "repeat")
	endless := tl.Tensors{"COUNT": tl.NewTensor([]int32{-1})}
	for range model.Stream(ctx, endless) {
		break
	}
	awaitInFlight(t, client, 0)

	var reader sync.WaitGroup
	reader.Go(func() {
		for range model.Stream(ctx, endless) {
			runtime.Goexit()
		}
	})
	reader.Wait()
	awaitInFlight(t, client, 0)

	for _, parent := range []context.Context{ctx, within(t, time.Hour)} {
		cancellable, cancel := context.WithCancel(parent)
		for _, err := range model.Stream(cancellable, endless) {
			wantError(t, err, nil)
			cancel()
			awaitInFlight(t, client, 0) // while the reader is still busy with a part
			break
		}
		cancel()
	}
}

func TestDaemonGoroutinesThatShareALeaseNeverDeadlock(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	_, model := connect(t, "identity_int32")
	pool := must(model.Pool(ctx, 1, oneElement...))
	for range 5 {
		lease := must(pool.Acquire(ctx))
		var users sync.WaitGroup
		for range 4 {
			users.Go(func() {
				for frame := range 30 {
					cancellable, cancel := context.WithCancel(ctx)
					time.AfterFunc(time.Duration(frame)*100*time.Microsecond, cancel)
					err := lease.Write(ctx, "INPUT0", tl.NewTensor([]int32{1}))
					if err == nil {
						_, err = lease.Infer(cancellable)
					}
					if err != nil && !errors.Is(err, tl.ErrCancelled) {
						wantError(t, err, os.ErrClosed)
					}
				}
				lease.Close()
			})
		}
		users.Wait()
	}
	_, output := echo(must(pool.Acquire(ctx)), 4)
	wantValues(t, output, 4)
}

// crowd begins more sequences than a connection allows calls, while another has the only slot.
func crowd(ctx context.Context, t *testing.T, client *tl.Client, model *tl.Model, wanted error) (wait func()) {
	var callers sync.WaitGroup
	for range moreThanAConnectionAllows {
		callers.Go(func() {
			sequence := model.Sequence()
			defer sequence.Close()
			wantError(t, failureOf(sequence.Infer(ctx, number(1), tl.LastStep())), wanted)
		})
	}
	const mostRequests = 3072
	awaitInFlight(t, client, mostRequests)
	return callers.Wait
}

func TestDaemonCallsBeyondTheLimitWaitAndStarveNoOther(t *testing.T) {
	client, model := connect(t, "one_slot", tl.WithWarmMemory(0, 0))
	holder, lease := model.Sequence(), must(model.Lease(ctx))
	must(holder.Infer(ctx, number(1)))
	wait := crowd(ctx, t, client, model, nil)

	wantError(t, failureOf(model.Sequence().Infer(within(t, 20*time.Millisecond), number(1))), tl.ErrTimeout)
	lease.Close()
	eventually(t, "the lease is released", func() bool { return len(status(client).Leases) == 0 })
	wantValues(t, outputOf(holder.Infer(ctx, number(2))), 2)
	wantError(t, holder.Close(), nil)
	wait()
}

func TestDaemonCallsBeyondTheLimitCanAllBeCancelled(t *testing.T) {
	client, model := connect(t, "one_slot")
	holder := model.Sequence()
	must(holder.Infer(ctx, number(1)))
	cancellable, cancel := context.WithCancel(ctx)
	wait := crowd(cancellable, t, client, model, tl.ErrCancelled)
	cancel()
	wait()
	wantError(t, holder.Close(), nil)
	eventually(t, "nothing is left", func() bool {
		session := status(client).Sessions[0]
		return session.InFlight == 0 && session.Sequences == 0
	})
}
