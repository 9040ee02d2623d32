package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"
	"unsafe"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

const service = "/inference.GRPCInferenceService/"

func direct(address string) func(size int) contender {
	ctx := context.Background()
	// The same windows as the library's, which spare a ping for each reply.
	conn := must(grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(1<<20), grpc.WithStaticConnWindowSize(16<<20)))
	name := fmt.Sprintf("bench-%d-go", os.Getpid())

	return func(size int) contender {
		sumAt := (size + 7) &^ 7
		memory, mapping := mapNewFile("/dev/shm/"+name, sumAt+8)
		region := &SystemSharedMemoryRegisterRequest{Name: name, Key: "/" + name, ByteSize: uint64(len(memory))}
		check(conn.Invoke(ctx, service+"SystemSharedMemoryRegister", region, &Empty{}))
		request := &ModelInferRequest{
			ModelName: "probe",
			Inputs: []*ModelInferRequest_InferInputTensor{
				{Name: "DATA", Datatype: "UINT8", Shape: []int64{int64(size)}, Parameters: slice(name, 0, size)},
			},
			Outputs: []*ModelInferRequest_InferRequestedOutputTensor{{Name: "SUM", Parameters: slice(name, sumAt, 8)}},
		}
		var response ModelInferResponse
		infer := func(value byte) int64 {
			fill(memory[:size], value)
			check(conn.Invoke(ctx, service+"ModelInfer", request, &response))
			return int64(binary.LittleEndian.Uint64(memory[sumAt:]))
		}
		return contender{infer, func() {
			check(os.Remove("/dev/shm/" + name))
			unregister(ctx, conn, name)
			check(syscall.Munmap(mapping))
		}}
	}
}

// mapNewFile gives the file the huge pages that a lease has, where the kernel allows it. Those need
// a mapping that starts on their boundary, so the memory lies inside a larger mapping.
func mapNewFile(path string, size int) (memory, mapping []byte) {
	const hugePage, collapse, readWrite = 2 << 20, 25, syscall.PROT_READ | syscall.PROT_WRITE
	file := must(os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600))
	defer file.Close()
	check(file.Truncate(int64(size)))
	mapping = must(syscall.Mmap(-1, 0, size+hugePage, readWrite, syscall.MAP_PRIVATE|syscall.MAP_ANON))
	memory = mapping[-uintptr(unsafe.Pointer(&mapping[0]))%hugePage:][:size]
	_, _, errno := syscall.Syscall6(syscall.SYS_MMAP, uintptr(unsafe.Pointer(&memory[0])), uintptr(size),
		readWrite, syscall.MAP_SHARED|syscall.MAP_FIXED, file.Fd(), 0)
	if errno != 0 {
		check(errno)
	}
	// The kernel collapses only what has pages already.
	clear(memory)
	_ = syscall.Madvise(memory, collapse)
	return memory, mapping
}

// unregister waits for Triton, which holds a region for a moment after it has answered.
func unregister(ctx context.Context, conn *grpc.ClientConn, name string) {
	for {
		err := conn.Invoke(ctx, service+"SystemSharedMemoryUnregister", &RegionName{Name: name}, &Empty{})
		if err == nil || !strings.Contains(err.Error(), "in use") {
			check(err)
			return
		}
		time.Sleep(time.Millisecond)
	}
}

func slice(region string, offset, size int) map[string]*InferParameter {
	return map[string]*InferParameter{
		"shared_memory_region":    {ParameterChoice: &InferParameter_StringParam{StringParam: region}},
		"shared_memory_offset":    {ParameterChoice: &InferParameter_Int64Param{Int64Param: int64(offset)}},
		"shared_memory_byte_size": {ParameterChoice: &InferParameter_Int64Param{Int64Param: int64(size)}},
	}
}
