#include "api/transport/grpc/connection.h"

#include <absl/container/inlined_vector.h>
#include <nghttp2/nghttp2.h>

#include <algorithm>
#include <limits>

namespace tensorlease::daemon {
namespace {

using Fields = absl::InlinedVector<nghttp2_nv, 6>;

// The most that a client can still send after we start to slow its connection. Until then flow
// control applies only to streams, so that a large message never blocks the others.
constexpr int32_t kConnectionWindow = 16 << 20;

nghttp2_nv Field(std::string_view name, std::string_view value) {
  const auto bytes = [](std::string_view text) {
    return reinterpret_cast<uint8_t*>(const_cast<char*>(text.data()));
  };
  return {
      .name = bytes(name), .value = bytes(value), .namelen = name.size(), .valuelen = value.size()};
}

void AddFields(Fields& fields, const Headers& headers) {
  for (const auto& [name, value] : headers) {
    fields.push_back(Field(name, value));
  }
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

// Returns true if the stream may proceed. Otherwise it adds the stream to the queue.
bool TakeTurn(std::set<StreamId>& line, StreamId stream, bool has_room) {
  if (has_room && (line.empty() || stream <= *line.begin())) {
    line.erase(stream);
    return true;
  }
  line.insert(stream);
  return false;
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
    GrpcConnection& connection = Of(self);
    if (const StreamId stream = frame->hd.stream_id; BeginsRequest(*frame)) {
      connection.calls_[stream] =
          std::make_shared<GrpcCall>(connection.loop_, connection.peer_, connection, stream);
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
      call->NoteData(AsText(bytes, size));
    }
    return 0;
  }

  // After all of a stream's headers, and after each frame of its data.
  static int Received(nghttp2_session* /*session*/, const nghttp2_frame* frame, void* self) {
    GrpcCall* call = Find(self, frame->hd.stream_id);
    if (call == nullptr || (frame->hd.type != NGHTTP2_HEADERS && frame->hd.type != NGHTTP2_DATA)) {
      return 0;
    }
    if (EndsStream(*frame)) {
      call->NoteEndOfInput();
    }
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

  static ssize_t Fill(nghttp2_session* session, StreamId stream, uint8_t* room, size_t size,
                      uint32_t* flags, nghttp2_data_source* /*source*/, void* self) {
    GrpcCall* call = Find(self, stream);
    const size_t filled = call ? call->Fill({reinterpret_cast<char*>(room), size}) : 0;
    if (const Headers* trailers = call ? call->DueTrailers() : nullptr) {
      *flags |= NGHTTP2_DATA_FLAG_EOF | NGHTTP2_DATA_FLAG_NO_END_STREAM;
      Fields fields;
      AddFields(fields, *trailers);
      nghttp2_submit_trailer(session, stream, fields.data(), fields.size());
    } else if (filled == 0) {
      return NGHTTP2_ERR_DEFERRED;
    }
    return static_cast<ssize_t>(filled);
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

GrpcConnection::GrpcConnection(Connections& owner, Fd socket, Peer peer, GrpcCall::Server serve)
    : PeerConnection(owner, std::move(socket), std::move(peer)), serve_(std::move(serve)) {
  static const nghttp2_session_callbacks* const callbacks = Callbacks::Table();
  static const nghttp2_option* const options = SessionOptions();
  Expect(nghttp2_session_server_new2(&session_, callbacks, this, options) == 0,
         "nghttp2 has memory");
  const nghttp2_settings_entry most_calls = {NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS,
                                             kMaxOpenCalls};
  nghttp2_submit_settings(session_, NGHTTP2_FLAG_NONE, &most_calls, 1);
}

GrpcConnection::~GrpcConnection() {
  nghttp2_session_del(session_);
}

void GrpcConnection::Take(std::optional<std::string_view> bytes) {
  if (!bytes || nghttp2_session_mem_recv(session_, reinterpret_cast<const uint8_t*>(bytes->data()),
                                         bytes->size()) < 0) {
    Close();
  }
}

void GrpcConnection::Advance() {
  for (const GrpcCallPtr& call : std::exchange(stirred_, {})) {
    call->Advance(serve_);
  }
  AdvanceLine(awaiting_delivery_);
  AdvanceLine(awaiting_room_);
  // Slow a connection through its window, but keep reading from it. Cancellations and window
  // updates then still arrive, and let calls end.
  if (awaiting_delivery_.empty()) {
    TopUp(0, nghttp2_session_get_local_window_size(session_), kConnectionWindow);
  }
}

void GrpcConnection::AdvanceLine(const std::set<StreamId>& line) {
  for (StreamId advanced = 0; !line.empty() && *line.begin() != advanced;) {
    advanced = *line.begin();
    calls_.at(advanced)->Self()->Advance(serve_);
  }
}

std::optional<Charge> GrpcConnection::TakeRoom(StreamId stream, uint64_t bytes) {
  const bool has_room = arriving_.Used() == 0 || arriving_.Used() + bytes <= kMaxRequestBytes;
  return TakeTurn(awaiting_room_, stream, has_room) ? std::optional(Charge(arriving_, bytes))
                                                    : std::nullopt;
}

bool GrpcConnection::MayDeliver(StreamId stream, uint64_t most_held_bytes) {
  return TakeTurn(awaiting_delivery_, stream, !peer_.held_bytes->MustWait(loop_, most_held_bytes));
}

void GrpcConnection::LeaveLines(StreamId stream) {
  if (!awaiting_room_.empty() || !awaiting_delivery_.empty()) {
    awaiting_room_.erase(stream);
    awaiting_delivery_.erase(stream);
    ProceedSoon();
  }
}

void GrpcConnection::Allow(StreamId stream, size_t bytes) {
  constexpr size_t kMostAtOnce = size_t{8} << 20;
  TopUp(stream, nghttp2_session_get_stream_local_window_size(session_, stream),
        static_cast<int32_t>(std::min(bytes, kMostAtOnce)));
}

void GrpcConnection::TopUp(StreamId stream, int32_t left, int32_t wanted) {
  if (left >= 0 && left < wanted / 2) {
    nghttp2_submit_window_update(session_, NGHTTP2_FLAG_NONE, stream, wanted - left);
    ProceedSoon();
  }
}

void GrpcConnection::Respond(StreamId stream, const Headers* only_trailers) {
  Fields fields = {Field(":status", "200"), Field("content-type", "application/grpc")};
  if (only_trailers != nullptr) {
    AddFields(fields, *only_trailers);
  }
  const nghttp2_data_provider body = {.read_callback = Callbacks::Fill};
  nghttp2_submit_response(session_, stream, fields.data(), fields.size(),
                          only_trailers != nullptr ? nullptr : &body);
  Flush();
}

void GrpcConnection::Resume(StreamId stream) {
  nghttp2_session_resume_data(session_, stream);
  Flush();
}

void GrpcConnection::Flush() {
  if (watch_ == nullptr) {
    return;
  }
  ssize_t produced = 0;
  const uint8_t* frame = nullptr;
  while (unsent_.size() < kReadBytes &&
         (produced = nghttp2_session_mem_send(session_, &frame)) > 0) {
    unsent_ += AsText(frame, produced);
  }
  const bool has_more = unsent_.size() >= kReadBytes;
  const std::optional<size_t> sent = SendSome(socket_, unsent_);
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
  const auto has_output = [](const auto& entry) { return entry.second->HasOutput(); };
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
}

}  // namespace tensorlease::daemon
