//go:build daemon

// What is Go's own, and so beyond the conformance suite. tests/go_client runs each TestDaemon
// against the real daemon and Triton.

package tensorlease_test

import (
	"context"
	"errors"
	"io/fs"
	"os"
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

func TestDaemonPoolReplacesARevokedLease(t *testing.T) {
	client, model := connect(t, "echo")
	pool := must(model.Pool(ctx, 1, oneElement...))
	lease := must(pool.Acquire(ctx))
	target := &pb.RevokeRequest_LeaseId{LeaseId: status(client).Leases[0].Id}
	must(client.Service().Revoke(ctx, &pb.RevokeRequest{Target: target}))
	_, err := lease.Infer(ctx)
	wantError(t, err, tl.ErrLeaseLost)
	lease.Close()
	if _, output := echo(must(pool.Acquire(ctx)), 4); output[0] != 4 {
		t.Errorf("got %v", output)
	}
}

func TestDaemonRevokedClientStaysOut(t *testing.T) {
	client, model := connect(t, "echo")
	target := &pb.RevokeRequest_SessionId{SessionId: status(client).Sessions[0].Id}
	must(client.Service().Revoke(ctx, &pb.RevokeRequest{Target: target}))
	_, err := model.Lease(ctx, oneElement...)
	wantError(t, err, tl.ErrRevoked)
	wantError(t, client.Ready(ctx, "", ""), tl.ErrRevoked)
}

func TestDaemonReloadedModelIsNoticed(t *testing.T) {
	client, model := connect(t, "changing")
	lease := must(model.Lease(ctx, oneElement...))
	config := strings.ReplaceAll(must(model.Describe(ctx)).ConfigJSON, "TYPE_INT32", "TYPE_FP32")
	must(client.Service().LoadModel(ctx, &pb.LoadModelRequest{Model: "changing", ConfigJson: config}))

	result := must(model.Infer(ctx, tl.Tensors{"INPUT0": tl.NewTensor([]float32{0.5})}))
	if output := must(tl.Output[float32](result, "OUTPUT0")); output[0] != 0.5 {
		t.Errorf("got %v", output)
	}
	_, err := lease.Infer(ctx)
	wantError(t, err, tl.ErrModelChanged)
}

func TestDaemonReshapeAndClassification(t *testing.T) {
	client, model := connect(t, "echo")
	lease := must(model.Lease(ctx, tl.WithShape("INPUT0", 8)))
	wantError(t, lease.Reshape(ctx, "INPUT0", 1000), tl.ErrTensorMismatch)
	wantError(t, lease.Reshape(ctx, "INPUT0", 3), nil)
	if input, output := echo(lease, 6); cap(input) != 3 || len(output) != 3 {
		t.Errorf("got %v and %v", input, output)
	}

	scores := tl.Tensors{"INPUT0": tl.NewTensor([]float32{1, 2, 9, 3})}
	result := must(must(client.Model(ctx, "classifier")).Infer(ctx, scores, tl.WithClassification("OUTPUT0", 1)))
	if classes := must(result.Strings("OUTPUT0")); len(classes) != 1 || !strings.HasSuffix(classes[0], ":2:cat") {
		t.Errorf("got %q", classes)
	}
}

func TestDaemonSharedSequenceGoesOnInAnotherClient(t *testing.T) {
	_, first := connect(t, "running_sums")
	_, second := connect(t, "running_sums")
	begun := first.Sequence(tl.WithSequenceID(7), tl.WithSharing(true))
	must(begun.Infer(ctx, tl.Tensors{"INPUT0": tl.NewTensor([]int32{2})}))
	begun.Close()

	lease := must(second.Lease(ctx))
	must(tl.Input[int32](ctx, lease, "INPUT0"))[0] = 3
	result := must(second.Sequence(tl.WithSequenceID(7), tl.WithSharing(false)).InferLease(ctx, lease, tl.LastStep()))
	if sum := must(tl.Output[int32](result, "OUTPUT0")); sum[0] != 5 {
		t.Errorf("got %v", sum)
	}
}

func TestDaemonRefusedSequenceDoesNotEndTheOneThatHasItsID(t *testing.T) {
	_, model := connect(t, "running_sums")
	step := tl.Tensors{"INPUT0": tl.NewTensor([]int32{2})}
	holder, refused := model.Sequence(tl.WithSequenceID(8)), model.Sequence(tl.WithSequenceID(8))
	must(holder.Infer(ctx, step))
	_, err := refused.Infer(ctx, step)
	wantError(t, err, tl.ErrSequenceInUse)
	refused.Close()
	if sum := must(tl.Output[int32](must(holder.Infer(ctx, step, tl.LastStep())), "OUTPUT0")); sum[0] != 4 {
		t.Errorf("got %v", sum)
	}
}

func TestDaemonSequenceClosedDuringItsFirstStepIsEnded(t *testing.T) {
	client, model := connect(t, "running_sums")
	sequence := model.Sequence()
	closeJustBeforeSending := tl.RequestOption(func(*pb.InferRequest) { sequence.Close() })
	must(sequence.Infer(ctx, tl.Tensors{"INPUT0": tl.NewTensor([]int32{2})}, closeJustBeforeSending))
	eventually(t, "the sequence is ended", func() bool { return status(client).Sessions[0].Sequences == 0 })
}

// The daemon sends this model one request at a time.
func TestDaemonRequestThatExpiresInTheQueueHasNotRun(t *testing.T) {
	client, model := connect(t, "slow")
	inputs := tl.Tensors{"INPUT0": tl.NewTensor(make([]int32, 4))}
	go model.Infer(ctx, inputs, tl.WithParameter("gate", os.Getenv("CLOSED_GATE")))
	eventually(t, "the model is busy", func() bool { return status(client).Sessions[0].InFlight == 1 })

	// A starved daemon may miss its grace now and then.
	inARow := 0
	eventually(t, "the outcome is known five times in a row", func() bool {
		brief, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
		defer cancel()
		_, err := model.Infer(brief, inputs)
		wantError(t, err, tl.ErrTimeout, context.DeadlineExceeded)
		inARow++
		if err.(*tl.Error).Outcome != tl.OutcomeNotRun {
			inARow = 0
		}
		return inARow == 5
	})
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
