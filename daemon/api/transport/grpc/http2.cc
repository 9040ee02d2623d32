#include "api/transport/grpc/http2.h"

#include <absl/container/inlined_vector.h>
#include <nghttp2/nghttp2.h>

#include <array>
#include <limits>

#include "broker/api_limits.h"

namespace tensorlease::daemon {
namespace {

using Fields = absl::InlinedVector<nghttp2_nv, 6>;

// Streams are what is slowed, so that a large message never holds up the others.
constexpr int32_t kConnectionWindow = 1 << 30;

nghttp2_nv Field(std::string_view name, std::string_view value) {
  const auto bytes = [](std::string_view text) {
    return reinterpret_cast<uint8_t*>(const_cast<char*>(text.data()));
  };
  return {
      .name = bytes(name), .value = bytes(value), .namelen = name.size(), .valuelen = value.size()};
}

Fields ResponseFields() {
  return {Field(":status", "200"), Field("content-type", "application/grpc")};
}

Fields Joined(Fields fields, const Headers& headers) {
  for (const auto& [name, value] : headers) {
    fields.push_back(Field(name, value));
  }
  return fields;
}

std::string_view AsText(const uint8_t* bytes, size_t size) {
  return {reinterpret_cast<const char*>(bytes), size};
}

bool EndsStream(const nghttp2_frame& frame) {
  return (frame.hd.flags & NGHTTP2_FLAG_END_STREAM) != 0;
}

bool BeginsRequest(const nghttp2_frame& frame) {
  return frame.hd.type == NGHTTP2_HEADERS && frame.headers.cat == NGHTTP2_HCAT_REQUEST;
}

const nghttp2_option* SessionOptions() {
  constexpr uint64_t kUnlimited = std::numeric_limits<uint32_t>::max();
  constexpr size_t kMostTrailerBytes = size_t{8} << 20;
  nghttp2_option* options = nullptr;
  Expect(nghttp2_option_new(&options) == 0, "nghttp2 has memory");
  nghttp2_option_set_no_auto_window_update(options, 1);
  nghttp2_option_set_no_closed_streams(options, 1);
  // Some clients give the socket's path as the authority, which HTTP forbids.
  nghttp2_option_set_no_http_messaging(options, 1);
  // Every timeout resets a stream. Dropping the connection for that would end its session.
  nghttp2_option_set_stream_reset_rate_limit(options, kUnlimited, kUnlimited);
  nghttp2_option_set_max_send_header_block_length(options, kMostTrailerBytes);
  return options;
}

void TopUp(nghttp2_session* session, StreamId stream, int32_t left, int32_t wanted) {
  if (left >= 0 && left < wanted / 2) {
    nghttp2_submit_window_update(session, NGHTTP2_FLAG_NONE, stream, wanted - left);
  }
}

}  // namespace

struct Http2Session::Callbacks {
  static Observer& Of(void* self) { return static_cast<Http2Session*>(self)->observer_; }

  static int BeginHeaders(nghttp2_session* /*session*/, const nghttp2_frame* frame, void* self) {
    if (BeginsRequest(*frame)) {
      Of(self).OnOpened(frame->hd.stream_id);
    }
    return 0;
  }

  static int Header(nghttp2_session* /*session*/, const nghttp2_frame* frame, const uint8_t* name,
                    size_t name_size, const uint8_t* value, size_t value_size, uint8_t /*flags*/,
                    void* self) {
    if (BeginsRequest(*frame)) {
      Of(self).OnHeader(frame->hd.stream_id, AsText(name, name_size), AsText(value, value_size));
    }
    return 0;
  }

  static int Data(nghttp2_session* /*session*/, uint8_t /*flags*/, StreamId stream,
                  const uint8_t* bytes, size_t size, void* self) {
    Of(self).OnData(stream, AsText(bytes, size));
    return 0;
  }

  static int Received(nghttp2_session* /*session*/, const nghttp2_frame* frame, void* self) {
    if (frame->hd.type == NGHTTP2_HEADERS || frame->hd.type == NGHTTP2_DATA) {
      Of(self).OnFrameEnd(frame->hd.stream_id, EndsStream(*frame));
    }
    return 0;
  }

  // Trailers end a call, so a client that is still sending is told to stop.
  static int Sent(nghttp2_session* session, const nghttp2_frame* frame, void* /*self*/) {
    const StreamId stream = frame->hd.stream_id;
    if (frame->hd.type == NGHTTP2_HEADERS && EndsStream(*frame) &&
        nghttp2_session_get_stream_remote_close(session, stream) == 0) {
      nghttp2_submit_rst_stream(session, NGHTTP2_FLAG_NONE, stream, NGHTTP2_NO_ERROR);
    }
    return 0;
  }

  static int Closed(nghttp2_session* /*session*/, StreamId stream, uint32_t /*code*/, void* self) {
    Of(self).OnClosed(stream);
    return 0;
  }

  static ssize_t Fill(nghttp2_session* session, StreamId stream, uint8_t* room, size_t size,
                      uint32_t* flags, nghttp2_data_source* /*source*/, void* self) {
    const Output output = Of(self).Fill(stream, {reinterpret_cast<char*>(room), size});
    if (output.trailers != nullptr) {
      *flags |= NGHTTP2_DATA_FLAG_EOF | NGHTTP2_DATA_FLAG_NO_END_STREAM;
      const Fields fields = Joined({}, *output.trailers);
      nghttp2_submit_trailer(session, stream, fields.data(), fields.size());
    } else if (output.bytes == 0) {
      return NGHTTP2_ERR_DEFERRED;
    }
    return static_cast<ssize_t>(output.bytes);
  }

  static const nghttp2_session_callbacks* Table() {
    nghttp2_session_callbacks* table = nullptr;
    Expect(nghttp2_session_callbacks_new(&table) == 0, "nghttp2 has memory");
    nghttp2_session_callbacks_set_on_begin_headers_callback(table, BeginHeaders);
    nghttp2_session_callbacks_set_on_header_callback(table, Header);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(table, Data);
    nghttp2_session_callbacks_set_on_frame_recv_callback(table, Received);
    nghttp2_session_callbacks_set_on_frame_send_callback(table, Sent);
    nghttp2_session_callbacks_set_on_stream_close_callback(table, Closed);
    return table;
  }
};

Http2Session::Http2Session(Observer& observer) : observer_(observer) {
  static const nghttp2_session_callbacks* const callbacks = Callbacks::Table();
  static const nghttp2_option* const options = SessionOptions();
  Expect(nghttp2_session_server_new2(&session_, callbacks, this, options) == 0,
         "nghttp2 has memory");
  const auto settings = std::to_array<nghttp2_settings_entry>(
      {{NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, kMaxOpenCalls}});
  nghttp2_submit_settings(session_, NGHTTP2_FLAG_NONE, settings.data(), settings.size());
}

Http2Session::~Http2Session() {
  nghttp2_session_del(session_);
}

bool Http2Session::Receive(std::string_view bytes) {
  const auto* first = reinterpret_cast<const uint8_t*>(bytes.data());
  if (nghttp2_session_mem_recv(session_, first, bytes.size()) < 0) {
    return false;
  }
  TopUp(session_, 0, nghttp2_session_get_local_window_size(session_), kConnectionWindow);
  return true;
}

bool Http2Session::Produce(std::string& bytes, size_t enough) {
  while (bytes.size() < enough) {
    const uint8_t* frame = nullptr;
    const ssize_t size = nghttp2_session_mem_send(session_, &frame);
    if (size <= 0) {
      return size == 0;
    }
    bytes += AsText(frame, size);
  }
  return true;
}

void Http2Session::Respond(StreamId stream) {
  const Fields fields = ResponseFields();
  const nghttp2_data_provider body = {.read_callback = Callbacks::Fill};
  nghttp2_submit_response(session_, stream, fields.data(), fields.size(), &body);
}

void Http2Session::Resume(StreamId stream) {
  nghttp2_session_resume_data(session_, stream);
}

void Http2Session::RespondWithoutBody(StreamId stream, const Headers& trailers) {
  const Fields fields = Joined(ResponseFields(), trailers);
  nghttp2_submit_response(session_, stream, fields.data(), fields.size(), nullptr);
}

void Http2Session::Allow(StreamId stream, size_t bytes) {
  constexpr size_t kMostAtOnce = size_t{8} << 20;
  TopUp(session_, stream, nghttp2_session_get_stream_local_window_size(session_, stream),
        static_cast<int32_t>(std::min(bytes, kMostAtOnce)));
}

void Http2Session::GoAway() {
  nghttp2_submit_goaway(session_, NGHTTP2_FLAG_NONE,
                        nghttp2_session_get_last_proc_stream_id(session_), NGHTTP2_NO_ERROR,
                        nullptr, 0);
}

bool Http2Session::IsClogged() const {
  // Each call has at most its headers, its trailers, a window and a reset waiting.
  return nghttp2_session_get_outbound_queue_size(session_) > size_t{4} * kMaxOpenCalls;
}

bool Http2Session::IsFinished() const {
  return nghttp2_session_want_read(session_) == 0 && nghttp2_session_want_write(session_) == 0;
}

}  // namespace tensorlease::daemon
