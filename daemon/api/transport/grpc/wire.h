// How gRPC lies in HTTP/2: the prefix of a message, and the headers that have a format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "api/transport/call.h"
#include "upstream/grpc/client.h"

namespace tensorlease::daemon {

struct MessagePrefix {
  static constexpr size_t kBytes = 5;

  // Nothing if there are too few bytes.
  static std::optional<MessagePrefix> Read(std::string_view bytes);

  bool compressed = false;
  uint32_t length = 0;
};

// What goes before a message of this size.
std::string EncodeMessagePrefix(size_t size);

// `encoding` is the call's grpc-encoding. Blocks, for as long as the result is large.
Result<std::string> Decompress(std::string_view encoding, std::string_view bytes,
                               uint64_t most_bytes);

// Nothing unless it is a valid grpc-timeout.
std::optional<uint64_t> ParseTimeoutMicros(std::string_view header);

// The code that the .proto gives for the reason.
int GrpcCodeOf(v1::Reason reason);

Headers TrailersFor(const GrpcStatus& status);
Headers TrailersFor(const Error& error);

// Whether every call has this header, so that it says nothing.
bool IsRoutineHeader(std::string_view name);

// A header's value as gRPC's library takes it. Nothing if it is illegal, or is gRPC's own.
std::optional<std::string> ValueToSendOn(std::string_view name, std::string_view value);

}  // namespace tensorlease::daemon
