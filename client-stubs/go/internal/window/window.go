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

// stuck holds the blocks whose file could not be unmapped. The heap must never have them back.
var stuck sync.Map

// A Window is a mapped file. It is for one goroutine at a time; its bytes are for any.
type Window struct {
	path  string
	size  int
	block *byte // nil once closed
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

// Bytes returns the file's bytes. After Move or Close, that slice is private memory, and zeroed.
func (w *Window) Bytes() []byte {
	start, _ := pages(w.block, w.size)
	return unsafe.Slice((*byte)(start), w.size)
}

// Move puts the file at a new address, out of reach of every slice taken so far. If it fails,
// the window is closed.
func (w *Window) Move() error {
	old := *w
	defer old.Close()
	w.block = allocate(w.size)

	if remap(old.block, w.block, w.size) == nil {
		return nil
	}
	err := w.mapFile()
	if err != nil {
		w.Close()
	}
	return err
}

// Close unmaps the file.
func (w *Window) Close() {
	if w.block != nil {
		runtime.SetFinalizer(w.block, nil)
		restore(w.block, w.size)
		w.block = nil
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
	runtime.SetFinalizer(block, func(block *byte) { restore(block, size) })
	return block
}

// restore makes a block ordinary memory again.
func restore(block *byte, size int) {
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
