// The direct lane: the service in the framing of lane.proto, served on the loop itself.
#pragma once

#include "api/transport/router.h"
#include "tensorlease/v1/lane.pb.h"

namespace tensorlease::daemon {

std::shared_ptr<PeerConnection> ServeLane(const Router& router, Fd socket, const Caller& caller);

Result<v1::Frame> ParseFrame(std::string_view bytes);
// Serialises a frame with its length prefix.
std::string EncodeFrame(const v1::Frame& frame);
// Serialises the start of a reply frame. The reply's own bytes must follow it.
std::string EncodeReplyHeader(uint64_t call, size_t reply_size);

}  // namespace tensorlease::daemon
