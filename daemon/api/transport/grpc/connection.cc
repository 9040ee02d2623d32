#include "api/transport/grpc/connection.h"

#include <algorithm>
#include <limits>

namespace tensorlease::daemon {
namespace {

// The most that a client can still send after we start to slow its connection. Until then flow
// control applies only to streams, so that a large message never blocks the others.
constexpr int32_t kConnectionWindow = 16 << 20;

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

}  // namespace

// These run inside nghttp2, so they only record events. The calls act in the next Advance.
struct GrpcConnection::Callbacks {
  static GrpcConnection& Of(void* self) { return *static_cast<GrpcConnection*>(self); }

  static GrpcCall* Find(void* self, StreamId stream) {
    const auto call = Of(self).calls_.find(stream);
    return call == Of(self).calls_.end() ? nullptr : call->second.get();
  }

  static int BeginHeaders(nghttp2_session* /*session*/, const nghttp2_frame* frame, void* self) {
    if (const StreamId stream = frame->hd.stream_id; BeginsRequest(*frame)) {
      Of(self).calls_[stream] = std::make_shared<GrpcCall>(Of(self), stream);
    }
    return 0;
  }

  static int Header(nghttp2_session* /*session*/, const nghttp2_frame* frame, const uint8_t* name,
                    size_t name_size, const uint8_t* value, size_t value_size, uint8_t /*flags*/,
                    void* self) {
    if (GrpcCall* call = Find(self, frame->hd.stream_id); call && BeginsRequest(*frame)) {
      call->NoteHeader(AsText(name, name_size), AsText(value, value_size));
    }
    return 0;
  }

  static int Data(nghttp2_session* /*session*/, uint8_t /*flags*/, StreamId stream,
                  const uint8_t* bytes, size_t size, void* self) {
    if (GrpcCall* call = Find(self, stream); call && !call->IsOver()) {
      call->inbox_.Append(AsText(bytes, size));
    }
    return 0;
  }

  // After all of a stream's headers, and after each frame of its data.
  static int Received(nghttp2_session* /*session*/, const nghttp2_frame* frame, void* self) {
    GrpcCall* call = Find(self, frame->hd.stream_id);
    if (call == nullptr || (frame->hd.type != NGHTTP2_HEADERS && frame->hd.type != NGHTTP2_DATA)) {
      return 0;
    }
    call->input_ended_ |= EndsStream(*frame);
    if (auto& stirred = Of(self).stirred_; stirred.empty() || stirred.back().get() != call) {
      stirred.push_back(call->Self());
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
    if (const auto closed = Of(self).calls_.extract(stream)) {
      closed.mapped()->NoteClosed();
      if (!closed.mapped()->IsOver()) {
        Of(self).stirred_.push_back(closed.mapped());
      }
    }
    return 0;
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

GrpcConnection::GrpcConnection(Loop& event_loop, Fd accepted, const Caller& peer,
                               Function<void(const GrpcCallPtr&)> serve)
    : PeerConnection(event_loop, std::move(accepted), peer), serve_(std::move(serve)) {
  static const nghttp2_session_callbacks* const callbacks = Callbacks::Table();
  static const nghttp2_option* const options = SessionOptions();
  Expect(nghttp2_session_server_new2(&session_, callbacks, this, options) == 0,
         "nghttp2 has memory");
  const nghttp2_settings_entry most_calls = {NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS,
                                             kMaxOpenCalls};
  nghttp2_submit_settings(session_, NGHTTP2_FLAG_NONE, &most_calls, 1);
}

void GrpcConnection::Take(std::optional<std::string_view> bytes) {
  if (!bytes || nghttp2_session_mem_recv(session_, reinterpret_cast<const uint8_t*>(bytes->data()),
                                         bytes->size()) < 0) {
    Close();
  }
}

void GrpcConnection::Advance() {
  for (const GrpcCallPtr& call : std::exchange(stirred_, {})) {
    call->Advance();
  }
  for (const std::set<StreamId>* line : {&awaiting_delivery_, &awaiting_room_}) {
    for (StreamId advanced = 0; !line->empty() && *line->begin() != advanced;) {
      advanced = *line->begin();
      calls_.at(advanced)->Self()->Advance();
    }
  }
  // Slow a connection through its window, but keep reading from it. Cancellations and window
  // updates then still arrive, and let calls end.
  if (awaiting_delivery_.empty()) {
    TopUp(0, nghttp2_session_get_local_window_size(session_), kConnectionWindow);
  }
}

void GrpcConnection::TopUp(StreamId stream, int32_t left, int32_t wanted) {
  if (left >= 0 && left < wanted / 2) {
    nghttp2_submit_window_update(session_, NGHTTP2_FLAG_NONE, stream, wanted - left);
    ProceedSoon();
  }
}

void GrpcConnection::Flush() {
  if (!IsOpen()) {
    return;
  }
  ssize_t produced = 0;
  const uint8_t* frame = nullptr;
  while (unsent_.size() < kReadBytes &&
         (produced = nghttp2_session_mem_send(session_, &frame)) > 0) {
    unsent_ += AsText(frame, produced);
  }
  const bool has_more = unsent_.size() >= kReadBytes;
  const std::optional<size_t> sent = SendSome(socket, unsent_);
  unsent_.erase(0, sent.value_or(0));
  const bool is_finished =
      nghttp2_session_want_read(session_) == 0 && nghttp2_session_want_write(session_) == 0;
  if (produced < 0 || !sent || (is_finished && unsent_.empty())) {
    CloseSoon();
    return;
  }
  const bool is_writing = has_more || !unsent_.empty();
  if (!is_writing && unsent_.capacity() > kMostKeptBytes) {
    unsent_.shrink_to_fit();
  }
  // A call queues at most four frames: headers, trailers, a window update and a reset. A longer
  // queue means that the client is not reading.
  const bool is_clogged =
      nghttp2_session_get_outbound_queue_size(session_) > size_t{4} * kMaxOpenCalls;
  watch_->Await({.readable = !is_writing || !is_clogged, .writable = is_writing});
  if (!stirred_.empty()) {
    ProceedSoon();
  }
}

bool GrpcConnection::IsFlushed() const {
  const auto has_output = [](const auto& entry) {
    return entry.second->outbox_.Size() > 0 || entry.second->trailers_;
  };
  return unsent_.empty() && std::ranges::none_of(calls_, has_output);
}

void GrpcConnection::SayGoodbye() {
  nghttp2_submit_goaway(session_, NGHTTP2_FLAG_NONE,
                        nghttp2_session_get_last_proc_stream_id(session_), NGHTTP2_NO_ERROR,
                        nullptr, 0);
  Flush();
}

void GrpcConnection::AbandonCalls() {
  for (auto& [stream, call] : std::exchange(calls_, {})) {
    call->NoteClosed();
    stirred_.push_back(std::move(call));
  }
  for (const GrpcCallPtr& call : std::exchange(stirred_, {})) {
    call->Abandon(Abandonment::kDisconnected);
  }
  nghttp2_session_del(std::exchange(session_, nullptr));
  std::string().swap(unsent_);
}

}  // namespace tensorlease::daemon
