// Package window maps a shared-memory file so that slices of it stay safe to use for ever.
//
// A slice of an ordinary mapping dangles once that is unmapped: it faults, or shows whatever is
// mapped there next. So the file is mapped over a block of Go's own heap, and closing puts zeroed
// pages in its place. The garbage collector then keeps the address from any other use for exactly
// as long as a slice points to it.
package window

import (
	"io/fs"
	"os"
	"runtime"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// stuck holds the blocks whose file could not be unmapped, so that the heap never reuses them.
var stuck sync.Map

// A Window is a mapped file. It is for one goroutine at a time; its bytes are for any.
type Window struct {
	path  string
	size  int
	block *byte // nil once closed
	// diverted is where the file was before Divert. It is private memory now.
	diverted *byte
}

// Open maps the first size bytes of a file.
func Open(path string, size int) (*Window, error) {
	w := &Window{path: path, size: size, block: allocate(size)}
	if err := w.mapFile(); err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

// IsOpen reports whether the file is mapped.
func (w *Window) IsOpen() bool { return w.block != nil }

// Bytes returns the file's bytes. After Move or Close, that slice is private memory, and zeroed.
func (w *Window) Bytes() []byte {
	start, _ := pages(w.block, w.size)
	return unsafe.Slice((*byte)(start), w.size)
}

// Move puts the file at a new address, out of reach of every slice taken so far. If it fails,
// the window is closed, as it is by Divert and Restore.
func (w *Window) Move() error {
	old, err := w.moveTo(allocate(w.size))
	w.free(&old)
	w.free(&w.diverted)
	return err
}

// Divert is like Move, but Restore can bring the file back to the slices taken so far.
func (w *Window) Divert() (err error) {
	if w.diverted, err = w.moveTo(allocate(w.size)); err == nil {
		makePrivate(w.diverted, w.size)
	} else {
		w.free(&w.diverted)
	}
	return err
}

// Restore undoes Divert. What was written to the private memory is dropped.
func (w *Window) Restore() error {
	target := w.diverted
	w.diverted = nil
	old, err := w.moveTo(target)
	w.free(&old)
	return err
}

// Close unmaps the file.
func (w *Window) Close() {
	w.free(&w.block)
	w.free(&w.diverted)
}

// moveTo maps the file over another block, and returns the old one, where it is still mapped.
func (w *Window) moveTo(block *byte) (old *byte, err error) {
	old, w.block = w.block, block
	if remap(old, block, w.size) != nil {
		if err = w.mapFile(); err != nil {
			w.free(&w.block)
		}
	}
	return old, err
}

// free leaves a block, zeroed, to the garbage collector.
func (w *Window) free(block **byte) {
	if *block != nil {
		runtime.SetFinalizer(*block, nil)
		makePrivate(*block, w.size)
		*block = nil
	}
}

func (w *Window) mapFile() error {
	file, err := os.OpenFile(w.path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer file.Close()

	if err := mapOver(w.block, w.size, unix.MAP_SHARED|unix.MAP_POPULATE, file.Fd()); err != nil {
		return &fs.PathError{Op: "mmap", Path: w.path, Err: err}
	}
	return nil
}

// allocate returns a block of the heap in which size bytes of whole pages fit.
func allocate(size int) *byte {
	// Unlike make, a Builder does not zero its memory, which would touch every page for nothing.
	var builder strings.Builder
	builder.Grow(size + 2*os.Getpagesize())
	builder.WriteByte(0)
	block := unsafe.StringData(builder.String())
	// A finalizer, unlike a cleanup, runs before the heap reuses a block that was never closed.
	runtime.SetFinalizer(block, func(block *byte) { makePrivate(block, size) })
	return block
}

// makePrivate makes a block ordinary memory again.
func makePrivate(block *byte, size int) {
	const noFile = ^uintptr(0)
	if err := mapOver(block, size, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS, noFile); err != nil {
		stuck.Store(block, nil)
	}
}

// mapOver replaces a block's pages. It avoids unix.MmapPtr, as remap does unix.MremapPtr: they
// turn a number into a pointer to the heap, which is fatal in a program built with -race.
func mapOver(block *byte, size int, flags, file uintptr) error {
	start, length := pages(block, size)
	const access = unix.PROT_READ | unix.PROT_WRITE
	_, _, errno := unix.Syscall6(unix.SYS_MMAP, uintptr(start), length, access, flags|unix.MAP_FIXED, file, 0)
	return errorOf(errno)
}

// remap maps one block's file over another, and takes the page tables along, so that nothing
// faults in again. It needs Linux 5.13.
func remap(from, to *byte, size int) error {
	source, length := pages(from, size)
	target, _ := pages(to, size)
	const flags = unix.MREMAP_MAYMOVE | unix.MREMAP_FIXED | unix.MREMAP_DONTUNMAP
	_, _, errno := unix.Syscall6(unix.SYS_MREMAP, uintptr(source), length, length, flags, uintptr(target), 0)
	return errorOf(errno)
}

func errorOf(errno unix.Errno) error {
	if errno == 0 {
		return nil
	}
	return errno
}

// pages returns the whole pages of a block that hold size bytes.
func pages(block *byte, size int) (start unsafe.Pointer, length uintptr) {
	mask := uintptr(os.Getpagesize() - 1)
	padding := -uintptr(unsafe.Pointer(block)) & mask
	return unsafe.Add(unsafe.Pointer(block), padding), (uintptr(size) + mask) &^ mask
}
