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
  // Returns the next contiguous bytes to send. More may follow them.
  std::string_view Front() const;
  // `count` must not exceed the size of Front.
  void Drop(size_t count);

 private:
  struct Large {
    EncodedResponse response;
    // The small responses that were appended between this and the next large one.
    std::string after;
  };

  Scheduler& scheduler_;
  std::string first_;
  std::list<Large> large_;
  // How much of the string that holds Front has been sent.
  size_t sent_ = 0;
  size_t size_ = 0;
};

}  // namespace tensorlease::daemon
