package tensorlease_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	tensorlease "github.com/tensorlease/tensorlease/client-stubs/go"
)

var (
	ctx   = context.Background()
	model *tensorlease.Model // from Client.Model
)

func ExampleModel_Pool() {
	pool, err := model.Pool(ctx, 8, tensorlease.WithShape("IMAGES", 1, 480, 640, 3))
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	// Any number of goroutines may call this.
	brightness := func(ctx context.Context, frame []byte) (int64, error) {
		lease, err := pool.Acquire(ctx)
		if err != nil {
			return 0, err
		}
		defer lease.Close()
		if err := lease.Write(ctx, "IMAGES", tensorlease.NewTensor(frame, 1, 480, 640, 3)); err != nil {
			return 0, err
		}
		result, err := lease.Infer(ctx, tensorlease.WithPriority(1))
		if err != nil {
			return 0, err
		}
		sums, err := tensorlease.Output[int64](result, "SUM")
		if err != nil {
			return 0, err
		}
		return sums[0], nil // a value, since the slice goes with the lease
	}
	fmt.Println(brightness(ctx, make([]byte, 480*640*3)))
}

func ExampleModel_Sequence() {
	track := model.Sequence()
	defer track.Close()

	step := tensorlease.Tensors{"INPUT0": tensorlease.NewTensor([]int32{1})}
	if _, err := track.Infer(ctx, step); err != nil {
		log.Fatal(err)
	}
	fmt.Println(track.Infer(ctx, step, tensorlease.LastStep()))
}

func ExampleModel_Stream() {
	prompt := tensorlease.Tensors{"PROMPT": tensorlease.NewStrings([]string{"Once upon a time"})}
	for part, err := range model.Stream(ctx, prompt, tensorlease.WithParameter("temperature", 0.7)) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(part.Strings("TEXT"))
	}
}

func ExampleWithMemory() {
	lease, err := model.Lease(ctx, tensorlease.WithMemory(tensorlease.CUDAMemory, ""))
	if err != nil {
		log.Fatal(err)
	}
	defer lease.Close()

	// Copy through the daemon, or open lease.Layout().Inputs["INPUT0"].CUDAHandle with your own CUDA.
	if err := lease.Write(ctx, "INPUT0", tensorlease.NewTensor([]float32{1, 2, 3, 4})); err != nil {
		log.Fatal(err)
	}
	if _, err := lease.Infer(ctx); err != nil {
		log.Fatal(err)
	}
	fmt.Println(lease.Read(ctx, "OUTPUT0"))
}

func ExampleError() {
	ctx, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
	defer cancel()
	_, err := model.Infer(ctx, tensorlease.Tensors{"INPUT0": tensorlease.NewTensor([]int32{1})})

	failed, _ := errors.AsType[*tensorlease.Error](err)
	switch {
	case err == nil:
	case errors.Is(err, context.DeadlineExceeded):
		fmt.Println("drop the frame")
	case failed.Retryable && failed.Outcome == tensorlease.OutcomeNotRun:
		fmt.Println("safe to send again")
	default:
		log.Fatal(err)
	}
}
