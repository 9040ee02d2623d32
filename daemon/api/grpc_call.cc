#include "api/grpc_call.h"

#include <grpc/grpc.h>

#include <tuple>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;
using grpc::StatusCode;

StatusCode CodeOf(v1::Reason reason) {
  switch (reason) {
    case v1::REASON_INVALID_REQUEST:
    case v1::REASON_TENSOR_UNKNOWN:
    case v1::REASON_TENSOR_MISMATCH:
    case v1::REASON_UPSTREAM_REJECTED:
      return StatusCode::INVALID_ARGUMENT;
    case v1::REASON_LIMIT_EXCEEDED:
    case v1::REASON_OUT_OF_MEMORY:
    case v1::REASON_OVERLOADED:
    case v1::REASON_QUOTA_EXCEEDED:
      return StatusCode::RESOURCE_EXHAUSTED;
    case v1::REASON_METHOD_UNKNOWN:
      return StatusCode::UNIMPLEMENTED;
    case v1::REASON_PERMISSION_DENIED:
    case v1::REASON_REVOKED:
      return StatusCode::PERMISSION_DENIED;
    case v1::REASON_TIMEOUT:
      return StatusCode::DEADLINE_EXCEEDED;
    case v1::REASON_CANCELLED:
      return StatusCode::CANCELLED;
    case v1::REASON_SHUTTING_DOWN:
    case v1::REASON_UPSTREAM_UNAVAILABLE:
      return StatusCode::UNAVAILABLE;
    case v1::REASON_SESSION_UNKNOWN:
      return StatusCode::UNAUTHENTICATED;
    case v1::REASON_LEASE_UNKNOWN:
    case v1::REASON_MODEL_UNAVAILABLE:
      return StatusCode::NOT_FOUND;
    case v1::REASON_LEASE_LOST:
    case v1::REASON_SEQUENCE_LOST:
      return StatusCode::DATA_LOSS;
    case v1::REASON_SLICE_OUT_OF_RANGE:
    case v1::REASON_OUTPUT_TOO_SMALL:
      return StatusCode::OUT_OF_RANGE;
    case v1::REASON_SLICE_BUSY:
    case v1::REASON_REQUEST_BARRED:
      return StatusCode::ABORTED;
    case v1::REASON_MEMORY_UNAVAILABLE:
    case v1::REASON_REGISTRATION_FAILED:
    case v1::REASON_MODEL_CHANGED:
    case v1::REASON_MODEL_DECOUPLED:
    case v1::REASON_SEQUENCE_NOT_STARTED:
      return StatusCode::FAILED_PRECONDITION;
    case v1::REASON_SEQUENCE_IN_USE:
      return StatusCode::ALREADY_EXISTS;
    default:
      return StatusCode::INTERNAL;
  }
}

grpc::ByteBuffer Serialise(const Message& message) {
  grpc::Slice bytes(message.ByteSizeLong());
  message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(bytes.begin()));
  return {&bytes, 1};
}

// gRPC aborts on a header that is not legal, and sets the rest of these itself.
bool MayBeSentOn(const std::string& name, const std::string& value) {
  const grpc_slice key = grpc_slice_from_static_buffer(name.data(), name.size());
  const grpc_slice text = grpc_slice_from_static_buffer(value.data(), value.size());
  return name != "user-agent" && !name.starts_with("grpc-") && grpc_header_key_is_legal(key) &&
         (grpc_is_binary_header(key) || grpc_header_nonbin_value_is_legal(text));
}

}  // namespace

int GrpcCodeOf(v1::Reason reason) {
  return CodeOf(reason);
}

std::optional<Duration> GrpcCall::TimeLeft() const {
  using Clock = std::chrono::system_clock;
  if (context.deadline() == Clock::time_point::max()) {
    return std::nullopt;
  }
  return std::chrono::duration_cast<Duration>(context.deadline() - Clock::now());
}

void GrpcCall::Begin(const Peer& peer) {
  peer_ = peer;
  if (const std::optional<Duration> left = TimeLeft()) {
    ExpireAfter(std::max(*left, 1us).count());
  }
}

void GrpcCall::OnDone() {
  done_ = true;
  // A client's deadline reaches us as a cancellation, at about the time that ours passes.
  const std::optional<Duration> left = TimeLeft();
  Abandon(left && *left < 20ms ? Abandonment::kTimedOut : Abandonment::kCancelled);
}

std::string GrpcCall::Header(const std::string& name) const {
  const auto header = context.client_metadata().find(name);
  if (header == context.client_metadata().end()) {
    return {};
  }
  return {header->second.begin(), header->second.end()};
}

Headers GrpcCall::OwnHeaders() const {
  Headers headers;
  for (const auto& [key, text] : context.client_metadata()) {
    std::string name(key.begin(), key.end());
    std::string value(text.begin(), text.end());
    if (MayBeSentOn(name, value)) {
      headers.emplace_back(std::move(name), std::move(value));
    }
  }
  return headers;
}

void GrpcCall::TakeRequest(Function<void(std::string_view)> use) {
  grpc::Slice bytes;
  if (!request.TrySingleSlice(&bytes).ok()) {
    std::ignore = request.DumpToSingleSlice(&bytes);
  }
  request.Clear();
  use({reinterpret_cast<const char*>(bytes.begin()), bytes.size()});
}

void GrpcCall::Receive(Function<void(std::optional<std::string_view>)> received) {
  if (IsOver()) {
    return;
  }
  writer.Read(&request, Tag([this, self = shared_from_this(),
                             received = std::move(received)](bool has_message) mutable {
    if (IsOver()) {
      return;
    }
    if (has_message) {
      TakeRequest(std::move(received));
    } else {
      received(std::nullopt);
    }
  }));
}

Completion* GrpcCall::Writing(Completion then) {
  return Tag([self = shared_from_this(), counted = Charge(tally_.writes, 1),
              then = std::move(then)](bool written) mutable { then(written); });
}

void GrpcCall::WriteResponse(const Message& response) {
  const grpc::ByteBuffer bytes = Serialise(response);
  // The call lives until its client has read this.
  Hold(bytes.Length());
  writer.WriteAndFinish(bytes, {}, grpc::Status::OK, Writing());
}

void GrpcCall::WritePart(const Message& response, Task taken) {
  parts_.push_back({.bytes = Serialise(response), .taken = std::move(taken)});
  WriteNext();
}

void GrpcCall::WriteEnd() {
  status_ = grpc::Status::OK;
  WriteNext();
}

void GrpcCall::WriteError(const Error& error) {
  // Percent-encoding may triple this text, and it shares 8 KiB with the trailers.
  constexpr size_t kMostDetailBytes = 512;
  context.AddTrailingMetadata("tensorlease-error-bin", error.SerializeAsString());
  context.AddTrailingMetadata("tensorlease-reason", v1::Reason_Name(error.reason()));
  status_ = grpc::Status(CodeOf(error.reason()), Abridged(error.message(), kMostDetailBytes));
  WriteNext();
}

void GrpcCall::WriteStatus(const GrpcStatus& status) {
  status_ = grpc::Status(static_cast<StatusCode>(status.code), status.text);
  WriteNext();
}

// gRPC allows one write at a time.
void GrpcCall::WriteNext() {
  if (writing_ || done_) {
    return;
  }
  if (!parts_.empty()) {
    writing_ = true;
    writer.Write(parts_.front().bytes, Writing([this](bool written) { OnWritten(written); }));
  } else if (status_) {
    writing_ = true;
    writer.Finish(*status_, Writing());
  }
}

void GrpcCall::OnWritten(bool written) {
  // After a failed write, OnDone follows.
  if (written) {
    writing_ = false;
    scheduler_.Soon(std::move(parts_.front().taken));
    parts_.pop_front();
    WriteNext();
  }
}

}  // namespace tensorlease::daemon
