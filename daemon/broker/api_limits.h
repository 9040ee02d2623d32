// The limits that the .proto states. Each is well above real use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/result.h"
#include "base/text.h"

namespace tensorlease::daemon {

inline constexpr uint64_t kMaxRequestBytes = uint64_t{64} << 20;
inline constexpr uint64_t kMaxConnectionBytes = uint64_t{256} << 20;
// The share of kMaxConnectionBytes for replies. The rest is for requests, calls and gRPC's buffers.
inline constexpr uint64_t kMaxReplyBytes = uint64_t{160} << 20;
// Triton takes just under 2 GiB. The rest is room for the parameters that the daemon adds.
inline constexpr uint64_t kMaxUpstreamBytes = (uint64_t{2} << 30) - (uint64_t{1} << 20);
// Even an empty call takes up about this much.
inline constexpr uint64_t kCallBytes = uint64_t{4} << 10;
inline constexpr uint64_t kMaxChunkBytes = uint64_t{16} << 20;
inline constexpr uint64_t kDefaultInlineLimit = uint64_t{1} << 20;
// The limit for one gRPC connection. The client queues further calls.
inline constexpr int kMaxOpenCalls = 32768;
// The most batches that one request may be split into.
inline constexpr int64_t kMaxBatches = int64_t{1} << 20;
inline constexpr size_t kMostBatchesAtOnce = 64;
inline constexpr size_t kMaxHeaderBytes = size_t{4} << 10;
inline constexpr int kMaxListLength = 1024;
inline constexpr int kMaxDimensions = 32;
inline constexpr size_t kMaxAliases = 16384;
inline constexpr size_t kMaxNameBytes = 1024;
inline constexpr size_t kMaxSequenceIdBytes = 128;

// Triton would cut the text short at a NUL. `what` names it in the error, as in "a tensor's name".
inline Result<> CheckNoNul(std::string_view what, std::string_view text) {
  if (text.find('\0') != std::string_view::npos) {
    return Fail(v1::REASON_INVALID_REQUEST, "{} holds a NUL: {}", what, Quoted(text));
  }
  return {};
}

inline Result<> CheckName(std::string_view what, std::string_view name) {
  if (name.size() > kMaxNameBytes) {
    return Fail(v1::REASON_LIMIT_EXCEEDED, "{} is {} bytes long; the limit is {}", what,
                name.size(), kMaxNameBytes);
  }
  return CheckNoNul(what, name);
}

}  // namespace tensorlease::daemon
