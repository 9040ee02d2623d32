#include "api/transport/grpc/wire.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <map>
#include <vector>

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
  static const std::map<int, std::vector<v1::Reason>> kReasons = {
      {grpc::INVALID_ARGUMENT,
       {v1::REASON_INVALID_REQUEST, v1::REASON_TENSOR_UNKNOWN, v1::REASON_TENSOR_MISMATCH,
        v1::REASON_UPSTREAM_REJECTED}},
      {grpc::RESOURCE_EXHAUSTED,
       {v1::REASON_LIMIT_EXCEEDED, v1::REASON_OUT_OF_MEMORY, v1::REASON_OVERLOADED,
        v1::REASON_QUOTA_EXCEEDED}},
      {grpc::UNIMPLEMENTED, {v1::REASON_METHOD_UNKNOWN}},
      {grpc::PERMISSION_DENIED, {v1::REASON_PERMISSION_DENIED, v1::REASON_REVOKED}},
      {grpc::DEADLINE_EXCEEDED, {v1::REASON_TIMEOUT}},
      {grpc::CANCELLED, {v1::REASON_CANCELLED}},
      {grpc::UNAVAILABLE, {v1::REASON_SHUTTING_DOWN, v1::REASON_UPSTREAM_UNAVAILABLE}},
      {grpc::UNAUTHENTICATED, {v1::REASON_SESSION_UNKNOWN}},
      {grpc::NOT_FOUND, {v1::REASON_LEASE_UNKNOWN, v1::REASON_MODEL_UNAVAILABLE}},
      {grpc::DATA_LOSS, {v1::REASON_LEASE_LOST, v1::REASON_SEQUENCE_LOST}},
      {grpc::OUT_OF_RANGE, {v1::REASON_SLICE_OUT_OF_RANGE, v1::REASON_OUTPUT_TOO_SMALL}},
      {grpc::ABORTED,
       {v1::REASON_SLICE_BUSY, v1::REASON_SEQUENCE_STEP_MISSED, v1::REASON_REQUEST_BARRED}},
      {grpc::FAILED_PRECONDITION,
       {v1::REASON_MEMORY_UNAVAILABLE, v1::REASON_REGISTRATION_FAILED, v1::REASON_MODEL_CHANGED,
        v1::REASON_MODEL_DECOUPLED, v1::REASON_SEQUENCE_NOT_STARTED}},
      {grpc::ALREADY_EXISTS, {v1::REASON_SEQUENCE_IN_USE}},
  };
  for (const auto& [code, reasons] : kReasons) {
    if (std::ranges::count(reasons, reason) > 0) {
      return code;
    }
  }
  return grpc::INTERNAL;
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
