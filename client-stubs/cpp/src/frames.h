// The frames that a client sends, and those that it makes up when the daemon cannot answer.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tensorlease/error.h"
#include "tensorlease/v1/lane.pb.h"

namespace tensorlease::internal {

using Message = google::protobuf::MessageLite;

std::string RequestFrame(std::uint64_t call, std::string_view method, const Message& request,
                         std::uint32_t window = 0);
std::string CancelFrame(std::uint64_t call);
std::string CreditFrame(std::uint64_t call, std::uint32_t credit);

// The last frame of a call that was sent and will get no answer.
v1::Frame BrokenFrame(const Error& cause);

Error DaemonGone(const std::string& why = "it closed the connection");
Error ClientClosed();
Error ClosedMidCall();

}  // namespace tensorlease::internal
