// glibc has these only from 2.36 on, and Debian 12's archives of libstdc++ and c-ares call them.
#include <sys/random.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>

extern "C" void arc4random_buf(void* buf, size_t size) noexcept {
  for (size_t filled = 0; filled < size;) {
    const ssize_t got = getrandom(static_cast<char*>(buf) + filled, size - filled, 0);
    if (got >= 0) {
      filled += got;
    } else if (errno != EINTR) {
      // As glibc does, since the caller cannot be told.
      std::abort();
    }
  }
}

extern "C" uint32_t arc4random() noexcept {
  uint32_t number = 0;
  arc4random_buf(&number, sizeof number);
  return number;
}
