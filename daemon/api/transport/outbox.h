#pragma once

#include <cstddef>
#include <list>
#include <string>
#include <string_view>

#include "api/transport/call.h"

namespace tensorlease::daemon {

// Bytes that wait to be sent. Small responses are joined, so that they go out together. A large one
// is never copied, and counts against its connection until its last byte has gone.
class Outbox {
 public:
  explicit Outbox(Scheduler& scheduler) : scheduler_(scheduler) {}

  void Append(std::string_view bytes);
  void Append(EncodedResponse response);

  size_t Size() const { return size_; }
  // The next bytes, which need not be all.
  std::string_view Front() const;
  // Takes at most those of Front.
  void Drop(size_t count);

 private:
  struct Large {
    EncodedResponse response;
    // What was appended between it and the next large one.
    std::string after;
  };

  Scheduler& scheduler_;
  std::string first_;
  std::list<Large> large_;
  // Of the string that Front is part of.
  size_t sent_ = 0;
  size_t size_ = 0;
};

}  // namespace tensorlease::daemon
