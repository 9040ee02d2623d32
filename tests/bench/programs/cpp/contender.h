// The ways in which C++ can send a tensor to the model `probe`, each in its best form.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace bench {

struct Addresses {
  std::string socket;
  std::string triton_grpc;
  std::string triton_http;
};

// Fills the whole tensor with a value, runs the model and returns its answer. It owns whatever is
// kept between requests.
using Request = std::function<int64_t(uint8_t)>;

// Unary gRPC to Triton, on a kept region.
Request DirectGrpc(const Addresses& addresses, size_t size);
// The daemon's gRPC API, with nothing but the generated stubs.
Request GeneratedStubs(const Addresses& addresses, size_t size);
// Fixed bytes to Triton's HTTP port, on a kept region: the least that any client can take.
Request BareHttp(const Addresses& addresses, size_t size);
// The same through a process that only passes bytes on: the least that any sidecar can take.
Request BareRelay(const Addresses& addresses, size_t size);

}  // namespace bench
