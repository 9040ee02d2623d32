// Preloaded, this counts a process's allocations in the first 8 bytes of the file that
// $ALLOCATION_COUNTER names.

#include <fcntl.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

// glibc's allocator, under the other names that it has for this purpose.
void* RealMalloc(size_t size) __asm__("__libc_malloc");
void* RealCalloc(size_t nmemb, size_t size) __asm__("__libc_calloc");
void* RealRealloc(void* ptr, size_t size) __asm__("__libc_realloc");

static _Atomic uint64_t before_main;
static _Atomic uint64_t* counter = &before_main;

__attribute__((constructor)) static void MapCounter(void) {
  const char* path = getenv("ALLOCATION_COUNTER");
  const int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
  void* mapped = mmap(NULL, sizeof *counter, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapped == MAP_FAILED) {
    abort();
  }
  close(file);
  counter = mapped;
}

void* malloc(size_t size) {
  ++*counter;
  return RealMalloc(size);
}

void* calloc(size_t nmemb, size_t size) {
  ++*counter;
  return RealCalloc(nmemb, size);
}

void* realloc(void* ptr, size_t size) {
  ++*counter;
  return RealRealloc(ptr, size);
}
