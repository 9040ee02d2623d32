// Sockets and shared memory as one uses them without a library.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace bench {

// Returns what a system call returned, or throws if it failed.
int64_t Checked(int64_t result, const char* what);

// Connects to "127.0.0.1:PORT".
int Dial(const std::string& address);

std::string Post(const std::string& path, const std::string& body);

// A connection that is kept alive.
class HttpConnection {
 public:
  explicit HttpConnection(int socket) : socket_(socket) {}
  HttpConnection(const HttpConnection&) = delete;
  HttpConnection& operator=(const HttpConnection&) = delete;
  ~HttpConnection();

  // Reads the whole reply, and says whether its status is 200.
  bool Exchange(std::string_view request);

 private:
  int socket_;
  std::array<char, 4096> reply_{};
};

// A file that holds the input at its start and the answer further on.
class Mapping {
 public:
  Mapping(const std::string& path, size_t size, size_t answer_offset);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  void Fill(uint8_t value) const;
  int64_t Answer() const;

 private:
  size_t size_;
  size_t answer_offset_;
  char* bytes_;
};

// A file in /dev/shm that Triton has registered under the same name.
class KeptRegion {
 public:
  KeptRegion(const std::string& triton_http, size_t size);
  KeptRegion(const KeptRegion&) = delete;
  KeptRegion& operator=(const KeptRegion&) = delete;
  ~KeptRegion();

  const std::string name;
  const size_t answer_offset;
  const Mapping mapping;

 private:
  HttpConnection control_;
  std::string unregister_;
  std::string path_;
};

}  // namespace bench
