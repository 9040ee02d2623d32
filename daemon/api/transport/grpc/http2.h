// The server's end of one HTTP/2 connection, on nghttp2. It has no socket: bytes go in and come
// out.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "upstream/grpc/client.h"

struct nghttp2_session;

namespace tensorlease::daemon {

using StreamId = int32_t;

class Http2Session {
 public:
  // What a stream has to send. It is asked again after Resume.
  struct Output {
    size_t bytes = 0;
    // Set once these bytes are the last.
    const Headers* trailers = nullptr;
  };

  // Runs within Receive and Produce, and must call no method of the session.
  class Observer {
   public:
    virtual ~Observer() = default;
    virtual void OnOpened(StreamId stream) = 0;
    virtual void OnHeader(StreamId stream, std::string_view name, std::string_view value) = 0;
    virtual void OnData(StreamId stream, std::string_view bytes) = 0;
    // After all of a stream's headers, and after each frame of its data.
    virtual void OnFrameEnd(StreamId stream, bool is_last) = 0;
    virtual void OnClosed(StreamId stream) = 0;
    virtual Output Fill(StreamId stream, std::span<char> room) = 0;
  };

  explicit Http2Session(Observer& observer);
  ~Http2Session();

  // False if the client has broken the protocol.
  bool Receive(std::string_view bytes);
  // Appends what there is to send, until `bytes` has about `enough`. False as for Receive.
  bool Produce(std::string& bytes, size_t enough);

  // Sends the headers of a response, whose body and trailers then come from Fill.
  void Respond(StreamId stream);
  void Resume(StreamId stream);
  // In place of Respond.
  void RespondWithoutBody(StreamId stream, const Headers& trailers);

  // Lets the client send about this much more. It gets no room that it is not given here.
  void Allow(StreamId stream, size_t bytes);

  // Takes no more calls.
  void GoAway();

  // Whether so many frames wait that the client cannot be reading.
  bool IsClogged() const;
  // Whether neither side has anything more to say.
  bool IsFinished() const;

 private:
  struct Callbacks;

  Observer& observer_;
  nghttp2_session* session_ = nullptr;
};

}  // namespace tensorlease::daemon
