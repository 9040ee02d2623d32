package window

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"
)

const size = 100_000

// newFile returns a file of sevens in shared memory.
func newFile(t *testing.T) string {
	file, err := os.CreateTemp("/dev/shm", "window-test")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.Remove(file.Name()) })
	defer file.Close()
	if _, err := file.Write(bytes.Repeat([]byte{7}, size)); err != nil {
		t.Fatal(err)
	}
	return file.Name()
}

func open(t *testing.T, path string) *Window {
	w, err := Open(path, size)
	if err != nil {
		t.Fatal(err)
	}
	return w
}

func mappings(t *testing.T, containing string) int {
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		t.Fatal(err)
	}
	return bytes.Count(maps, []byte(containing))
}

func isAll(data []byte, value byte) bool { return bytes.Count(data, []byte{value}) == size }

func TestWritesReachTheFile(t *testing.T) {
	path := newFile(t)
	w := open(t, path)
	defer w.Close()
	w.Bytes()[size-1] = 9
	if data, _ := os.ReadFile(path); data[0] != 7 || data[size-1] != 9 {
		t.Errorf("the file starts with %d and ends with %d", data[0], data[size-1])
	}
}

func TestSliceOfAClosedWindowNeverShowsALaterOne(t *testing.T) {
	path := newFile(t)
	w := open(t, path)
	stale := w.Bytes()
	w.Close()
	w.Close()
	if mappings(t, path) != 0 {
		t.Error("the file is still mapped")
	}
	for range 20 {
		runtime.GC()
		defer open(t, path).Close()
	}
	if !isAll(stale, 0) {
		t.Error("the slice is not all zeros")
	}
}

func TestMoveKeepsTheBytesAndCutsOffOldSlices(t *testing.T) {
	w := open(t, newFile(t))
	defer w.Close()
	stale := w.Bytes()
	if err := w.Move(); err != nil {
		t.Fatal(err)
	}
	if !isAll(stale, 0) {
		t.Error("the old slice still shows the file")
	}
	stale[0] = 1
	if !isAll(w.Bytes(), 7) {
		t.Error("the file's bytes changed")
	}
}

func TestDivertedSlicesComeBackToAFileThatWasDeleted(t *testing.T) {
	path := newFile(t)
	w := open(t, path)
	kept := w.Bytes()
	os.Remove(path)
	if err := w.Divert(); err != nil {
		t.Fatal(err)
	}
	kept[0] = 1
	if !isAll(w.Bytes(), 7) {
		t.Error("a diverted slice changed the file")
	}
	if err := w.Restore(); err != nil {
		t.Fatal(err)
	}
	if !isAll(kept, 7) || &kept[0] != &w.Bytes()[0] || mappings(t, path) != 1 {
		t.Error("the file is not back, or not only there")
	}
	w.Close()
}

func TestMovingForEverUsesNoMoreMemory(t *testing.T) {
	w := open(t, newFile(t))
	defer w.Close()
	before := mappings(t, "\n")
	for range 5000 {
		if err := w.Move(); err != nil {
			t.Fatal(err)
		}
	}
	// How much garbage piles up depends on the load of the host, so only live memory counts.
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	if grown := mappings(t, "\n") - before; grown > 500 || stats.HeapAlloc > 100*size {
		t.Errorf("there are %d more mappings, and the heap has %d bytes", grown, stats.HeapAlloc)
	}
}

func TestForgottenWindowIsUnmappedOnlyAfterItsLastSlice(t *testing.T) {
	path := newFile(t)
	kept := open(t, path).Bytes()
	runtime.GC()
	runtime.GC()
	if !isAll(kept, 7) {
		t.Error("the slice lost the file")
	}
	for deadline := time.Now().Add(30 * time.Second); mappings(t, path) > 0; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the file is still mapped")
		}
		runtime.GC()
	}
}

func TestMissingFileIsAnError(t *testing.T) {
	if _, err := Open(filepath.Join(t.TempDir(), "absent"), size); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("got %v", err)
	}
}
