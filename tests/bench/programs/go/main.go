// The benchmark's Go contenders: the client library, and gRPC straight to Triton on a kept region.
package main

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	tensorlease "github.com/tensorlease/tensorlease/client-stubs/go"
)

// A contender is set up for one size. Its infer fills the input with a value and returns the sum.
type contender struct {
	infer func(value byte) int64
	close func()
}

func main() {
	if len(os.Args) != 5 || (os.Args[1] != "lease" && os.Args[1] != "direct") {
		fmt.Fprintln(os.Stderr, "usage: go lease|direct SOCKET TRITON_GRPC TRITON_HTTP")
		os.Exit(2)
	}
	if os.Args[1] == "direct" {
		serve(direct(os.Args[3]))
		return
	}
	client := must(tensorlease.Connect(context.Background(), tensorlease.WithSocket(os.Args[2])))
	defer client.Close()
	serve(leased(must(client.Model(context.Background(), "probe"))))
}

// serve takes a turn for each line of standard input.
func serve(setUp func(size int) contender) {
	current, currentSize := contender{close: func() {}}, 0
	var value byte
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var size, micros int
		must(fmt.Sscan(lines.Text(), &size, &micros))
		if size != currentSize {
			current.close()
			current, currentSize = setUp(size), size
		}
		var times []int64
		end := time.Now().Add(time.Duration(micros) * time.Microsecond)
		for len(times) == 0 || time.Now().Before(end) {
			value = value%255 + 1
			start := time.Now()
			sum := current.infer(value)
			times = append(times, time.Since(start).Nanoseconds())
			if sum != int64(size)+3*int64(value) {
				current.close()
				log.Fatalf("%d bytes of %d gave %d", size, value, sum)
			}
		}
		fmt.Println(strings.Trim(fmt.Sprint(times), "[]"))
	}
	current.close()
}

func leased(model *tensorlease.Model) func(size int) contender {
	ctx := context.Background()
	return func(size int) contender {
		lease := must(model.Lease(ctx, tensorlease.WithShape("DATA", int64(size))))
		infer := func(value byte) int64 {
			fill(must(tensorlease.Input[uint8](ctx, lease, "DATA")), value)
			return must(tensorlease.Output[int64](must(lease.Infer(ctx)), "SUM"))[0]
		}
		return contender{infer, func() { lease.Close() }}
	}
}

// fill stands in for memset, which Go has only for zeros.
func fill(data []byte, value byte) {
	const block = 8 << 10
	filled := copy(data, bytes.Repeat([]byte{value}, min(len(data), 64)))
	for filled < len(data) {
		filled += copy(data[filled:], data[:min(filled, block)])
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
