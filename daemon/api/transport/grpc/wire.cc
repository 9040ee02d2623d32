#include "api/transport/grpc/wire.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <arpa/inet.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

std::string PercentEncoded(std::string_view text) {
  std::string encoded;
  for (size_t index = 0; index < text.size(); ++index) {
    const char letter = text[index];
    // HTTP/2 allows no space at either end of a value.
    const bool is_outer_space = letter == ' ' && (index == 0 || index == text.size() - 1);
    if (absl::ascii_isprint(letter) && letter != '%' && !is_outer_space) {
      encoded += letter;
    } else {
      encoded += fmt::format("%{:02X}", static_cast<unsigned char>(letter));
    }
  }
  return encoded;
}

bool IsLegalName(std::string_view name) {
  return !name.empty() && std::ranges::all_of(name, [](unsigned char letter) {
    return absl::ascii_islower(letter) || absl::ascii_isdigit(letter) || letter == '-' ||
           letter == '_' || letter == '.';
  });
}

}  // namespace

int GrpcCodeOf(v1::Reason reason) {
  switch (reason) {
    case v1::REASON_INVALID_REQUEST:
    case v1::REASON_TENSOR_UNKNOWN:
    case v1::REASON_TENSOR_MISMATCH:
    case v1::REASON_UPSTREAM_REJECTED:
      return grpc::INVALID_ARGUMENT;
    case v1::REASON_LIMIT_EXCEEDED:
    case v1::REASON_OUT_OF_MEMORY:
    case v1::REASON_OVERLOADED:
    case v1::REASON_QUOTA_EXCEEDED:
      return grpc::RESOURCE_EXHAUSTED;
    case v1::REASON_METHOD_UNKNOWN:
      return grpc::UNIMPLEMENTED;
    case v1::REASON_PERMISSION_DENIED:
    case v1::REASON_REVOKED:
      return grpc::PERMISSION_DENIED;
    case v1::REASON_TIMEOUT:
      return grpc::DEADLINE_EXCEEDED;
    case v1::REASON_CANCELLED:
      return grpc::CANCELLED;
    case v1::REASON_SHUTTING_DOWN:
    case v1::REASON_UPSTREAM_UNAVAILABLE:
      return grpc::UNAVAILABLE;
    case v1::REASON_SESSION_UNKNOWN:
      return grpc::UNAUTHENTICATED;
    case v1::REASON_LEASE_UNKNOWN:
    case v1::REASON_MODEL_UNAVAILABLE:
      return grpc::NOT_FOUND;
    case v1::REASON_LEASE_LOST:
    case v1::REASON_SEQUENCE_LOST:
      return grpc::DATA_LOSS;
    case v1::REASON_SLICE_OUT_OF_RANGE:
    case v1::REASON_OUTPUT_TOO_SMALL:
      return grpc::OUT_OF_RANGE;
    case v1::REASON_SLICE_BUSY:
    case v1::REASON_SEQUENCE_STEP_MISSED:
    case v1::REASON_REQUEST_BARRED:
      return grpc::ABORTED;
    case v1::REASON_MEMORY_UNAVAILABLE:
    case v1::REASON_REGISTRATION_FAILED:
    case v1::REASON_MODEL_CHANGED:
    case v1::REASON_MODEL_DECOUPLED:
    case v1::REASON_SEQUENCE_NOT_STARTED:
      return grpc::FAILED_PRECONDITION;
    case v1::REASON_SEQUENCE_IN_USE:
      return grpc::ALREADY_EXISTS;
    default:
      return grpc::INTERNAL;
  }
}

std::optional<MessagePrefix> MessagePrefix::Read(std::string_view bytes) {
  if (bytes.size() < kBytes) {
    return std::nullopt;
  }
  uint32_t big_endian = 0;
  std::memcpy(&big_endian, &bytes[1], sizeof big_endian);
  return MessagePrefix{.compressed = bytes[0] != 0, .length = ntohl(big_endian)};
}

std::string EncodeMessagePrefix(size_t size) {
  const uint32_t big_endian = htonl(size);
  std::string bytes(MessagePrefix::kBytes, '\0');
  std::memcpy(&bytes[1], &big_endian, sizeof big_endian);
  return bytes;
}

Result<std::string> Decompress(std::string_view encoding, std::string_view bytes,
                               uint64_t most_bytes) {
  if (encoding != "gzip" && encoding != "deflate") {
    return Fail(v1::REASON_INVALID_REQUEST,
                "the request is compressed as {}: use gzip, deflate or no compression",
                Quoted(encoding));
  }
  // Tells gzip from deflate by their first bytes.
  constexpr int kEitherFormat = 32;
  constexpr size_t kPieceBytes = size_t{64} << 10;
  z_stream stream = {.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(bytes.data())),
                     .avail_in = static_cast<uInt>(bytes.size())};
  Expect(inflateInit2(&stream, MAX_WBITS + kEitherFormat) == Z_OK, "zlib starts");
  std::string plain;
  int status = Z_OK;
  while (status == Z_OK && plain.size() <= most_bytes) {
    plain.resize(plain.size() + kPieceBytes);
    stream.next_out = reinterpret_cast<Bytef*>(&plain[plain.size() - kPieceBytes]);
    stream.avail_out = kPieceBytes;
    status = inflate(&stream, Z_NO_FLUSH);
    plain.resize(plain.size() - stream.avail_out);
  }
  inflateEnd(&stream);
  if (plain.size() > most_bytes) {
    return Fail(v1::REASON_LIMIT_EXCEEDED,
                "decompressed, the request is above the limit of {}: put large tensors in a lease",
                FormatBytes(most_bytes));
  }
  if (status != Z_STREAM_END) {
    return Fail(v1::REASON_INVALID_REQUEST, "the request is not valid {}", encoding);
  }
  plain.shrink_to_fit();
  return plain;
}

std::optional<uint64_t> ParseTimeoutMicros(std::string_view header) {
  constexpr std::string_view kUnits = "umSMH";
  constexpr auto kMicros =
      std::to_array<uint64_t>({1, 1'000, 1'000'000, 60'000'000, 3'600'000'000});
  // The protocol allows eight digits, and some libraries send a ninth.
  constexpr size_t kLongest = 10;
  uint64_t count = 0;
  if (header.empty() || header.size() > kLongest ||
      !absl::SimpleAtoi(absl::string_view(header.data(), header.size() - 1), &count)) {
    return std::nullopt;
  }
  if (header.back() == 'n') {
    return count / 1'000;
  }
  const size_t unit = kUnits.find(header.back());
  return unit < kMicros.size() ? std::optional(count * kMicros.at(unit)) : std::nullopt;
}

Headers TrailersFor(const GrpcStatus& status) {
  // The limit is high, so that a model's traceback arrives whole.
  constexpr size_t kMostTextBytes = size_t{1} << 20;
  Headers trailers = {{"grpc-status", std::to_string(status.code)}};
  if (!status.text.empty()) {
    const std::string_view text = status.text;
    trailers.emplace_back("grpc-message", PercentEncoded(text.substr(0, kMostTextBytes)));
  }
  return trailers;
}

Headers TrailersFor(const Error& error) {
  // Percent-encoding may triple this text, and it shares 8 KiB with the other trailers.
  constexpr size_t kMostDetailBytes = 512;
  Headers trailers = TrailersFor(GrpcStatus{.code = GrpcCodeOf(error.reason()),
                                            .text = Abridged(error.message(), kMostDetailBytes)});
  std::string encoded = absl::Base64Escape(error.SerializeAsString());
  encoded.erase(encoded.find_last_not_of('=') + 1);
  trailers.emplace_back("tensorlease-error-bin", std::move(encoded));
  trailers.emplace_back("tensorlease-reason", v1::Reason_Name(error.reason()));
  return trailers;
}

bool IsRoutineHeader(std::string_view name) {
  constexpr auto kRoutine = std::to_array<std::string_view>(
      {"user-agent", "content-type", "content-length", "te", "host", "grpc-accept-encoding"});
  return name.starts_with(':') || std::ranges::count(kRoutine, name) > 0;
}

// gRPC's library aborts on a header that is not legal.
std::optional<std::string> ValueToSendOn(std::string_view name, std::string_view value) {
  if (!IsLegalName(name) || name.starts_with("grpc-")) {
    return std::nullopt;
  }
  std::string plain(value);
  const bool is_legal = name.ends_with("-bin") ? absl::Base64Unescape(std::string(value), &plain)
                                               : std::ranges::all_of(value, absl::ascii_isprint);
  return is_legal ? std::optional(std::move(plain)) : std::nullopt;
}

}  // namespace tensorlease::daemon
