//go:build daemon

// What is Go's own, and so beyond the conformance suite. tests/go_client runs each TestDaemon
// against the real daemon and Triton.

package tensorlease_test

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"testing"
	"time"

	tl "github.com/tensorlease/tensorlease/client-stubs/go"
	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func connect(t *testing.T, name string, options ...tl.ConnectOption) (*tl.Client, *tl.Model) {
	client := must(tl.Connect(ctx, append(options, tl.WithName(t.Name()), tl.WithWaitForReady())...))
	t.Cleanup(func() { client.Close() })
	return client, must(client.Model(ctx, name))
}

func status(client *tl.Client) *pb.GetStatusResponse {
	return must(client.Service().GetStatus(ctx, &pb.GetStatusRequest{}))
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func wantError(t *testing.T, err error, targets ...error) {
	t.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			t.Errorf("wanted %v, got %v", target, err)
		}
	}
}

func echo(lease *tl.Lease, value int32) (input, output []int32) {
	input = must(tl.Input[int32](ctx, lease, "INPUT0"))
	input[0] = value
	return input, must(tl.Output[int32](must(lease.Infer(ctx)), "OUTPUT0"))
}

var oneElement = []tl.LayoutOption{tl.WithShape("INPUT0", 1), tl.WithShape("OUTPUT0", 1)}

func TestDaemonSlicesNeverMeetTheNextUserOfTheirMemory(t *testing.T) {
	_, model := connect(t, "echo", tl.WithWarmMemory(1<<20, time.Hour))
	pool := must(model.Pool(ctx, 1, oneElement...))
	for name, take := range map[string]func() (*tl.Lease, error){
		"pool": func() (*tl.Lease, error) { return pool.Acquire(ctx) },
		"warm": func() (*tl.Lease, error) { return model.Lease(ctx, oneElement...) },
	} {
		first := must(take())
		staleInput, staleOutput := echo(first, 1)
		first.Close()

		second := must(take())
		if second.Layout().Inputs["INPUT0"].Path != first.Layout().Inputs["INPUT0"].Path {
			t.Errorf("%s: the memory was not reused", name)
		}
		input, output := echo(second, 2)
		if staleInput[0] != 0 || staleOutput[0] != 0 {
			t.Errorf("%s: stale slices show %v and %v", name, staleInput, staleOutput)
		}
		staleInput[0], staleOutput[0] = 3, 3
		if input[0] != 2 || output[0] != 2 {
			t.Errorf("%s: stale slices changed the next request to %v and %v", name, input, output)
		}
	}
}

func TestDaemonSlicesOutliveTheClientButNotTheLease(t *testing.T) {
	client, model := connect(t, "echo")
	lease := must(model.Lease(ctx, oneElement...))
	_, output := echo(lease, 5)
	result := must(lease.Infer(ctx))
	client.Close()
	_, err := lease.Infer(ctx)
	wantError(t, err, fs.ErrClosed)
	if output[0] != 5 {
		t.Errorf("the output became %v", output)
	}
	lease.Close()
	_, err = tl.Output[int32](result, "OUTPUT0")
	wantError(t, err, fs.ErrClosed, tl.ErrLeaseUnknown)
}

func TestDaemonLargeTensorsReuseOneLeaseWhichThenExpires(t *testing.T) {
	client, model := connect(t, "echo", tl.WithWarmMemory(64<<20, 3*time.Second))
	// The first reply shows how much room the outputs want.
	must(model.Infer(ctx, tl.Tensors{"INPUT0": tl.NewTensor(make([]int32, 1_000_000))}))
	before := status(client).Counters.Registrations
	var kept [][]int32
	for i := range 3 {
		values := slices.Repeat([]int32{int32(i)}, 1_000_000-i)
		result := must(model.Infer(ctx, tl.Tensors{"INPUT0": tl.NewTensor(values)}, tl.WithShape("OUTPUT0", 1_000_000)))
		kept = append(kept, must(tl.Output[int32](result, "OUTPUT0")))
	}
	if made := status(client).Counters.Registrations - before; made != 1 {
		t.Errorf("%d regions were registered", made)
	}
	eventually(t, "the idle lease is released", func() bool { return len(status(client).Leases) == 0 })
	for i, output := range kept {
		if len(output) != 1_000_000-i || slices.Max(output) != int32(i) || slices.Min(output) != int32(i) {
			t.Errorf("output %d changed", i)
		}
	}
}

// The daemon has room for 64 MiB.
func TestDaemonWarmMemoryIsGivenUpWhenAnotherClientNeedsIt(t *testing.T) {
	large := tl.WithShape("INPUT0", 10<<20)
	_, idle := connect(t, "echo", tl.WithWarmMemory(64<<20, time.Hour))
	must(idle.Lease(ctx, large)).Close()
	_, needy := connect(t, "echo")
	must(needy.Lease(ctx, large, tl.WithWaitForRoom(30*time.Second)))
	_, err := needy.Lease(ctx, large)
	wantError(t, err, tl.ErrOutOfMemory)
}

func TestDaemonReshape(t *testing.T) {
	_, model := connect(t, "echo")
	lease := must(model.Lease(ctx, tl.WithShape("INPUT0", 8)))
	wantError(t, lease.Reshape(ctx, "INPUT0", 1000), tl.ErrTensorMismatch)
	wantError(t, lease.Reshape(ctx, "INPUT0", 3), nil)
	if input, output := echo(lease, 6); cap(input) != 3 || len(output) != 3 {
		t.Errorf("got %v and %v", input, output)
	}
}

func TestDaemonReshapeAdvisesASplitLayoutWhichTakesAnyRows(t *testing.T) {
	_, model := connect(t, "image_sum")
	full := must(model.Lease(ctx, tl.WithShape("IMAGES", 32, 1, 1, 3)))
	err := full.Reshape(ctx, "IMAGES", 33, 1, 1, 3)
	wantError(t, err, tl.ErrTensorMismatch)
	if text := err.Error(); !strings.Contains(text, "[33, 1, 1, 3]") || !strings.Contains(text, "WithSplitLayout") {
		t.Errorf("got %v", err)
	}

	lease := must(model.Lease(ctx, tl.WithShape("IMAGES", 33, 1, 1, 3), tl.WithSplitLayout()))
	for _, rows := range []int{33, 0} {
		wantError(t, lease.Reshape(ctx, "IMAGES", int64(rows), 1, 1, 3), nil)
		pixels := must(tl.Input[uint8](ctx, lease, "IMAGES"))
		copy(pixels, slices.Repeat([]uint8{2}, len(pixels)))
		wantValues(t, must(tl.Output[int64](must(lease.Infer(ctx)), "SUM")), slices.Repeat([]int64{6}, rows)...)
	}
}

func TestDaemonSequenceClosedDuringItsFirstStepIsEnded(t *testing.T) {
	client, model := connect(t, "running_sums")
	sequence := model.Sequence()
	closeJustBeforeSending := tl.RequestOption(func(*pb.InferRequest) { sequence.Close() })
	must(sequence.Infer(ctx, tl.Tensors{"INPUT0": tl.NewTensor([]int32{2})}, closeJustBeforeSending))
	eventually(t, "the sequence is ended", func() bool { return status(client).Sessions[0].Sequences == 0 })
}

func TestDaemonOverwrittenResultIsRefused(t *testing.T) {
	_, model := connect(t, "echo")
	lease := must(model.Lease(ctx, oneElement...))
	earlier := must(lease.Infer(ctx))
	echo(lease, 2)
	_, err := tl.Output[int32](earlier, "OUTPUT0")
	wantError(t, err, tl.ErrInvalidRequest)
}

func TestDaemonContextErrorsAreThoseOfTheStandardLibrary(t *testing.T) {
	client, model := connect(t, "echo")
	cancelled, cancel := context.WithCancel(ctx)
	cancel()
	_, err := model.Describe(cancelled)
	wantError(t, err, context.Canceled, tl.ErrCancelled)

	brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	wantError(t, client.WaitForReady(brief, "absent", ""), context.DeadlineExceeded)
}
