// Triton's own gRPC API on the daemon's socket, so that existing programs need only a new address.
// The calling process is the session. Calls about shared memory and inference are translated onto
// the broker; all others go to Triton as they came.
#pragma once

#include <string>
#include <string_view>

#include "api/triton/translation.h"
#include "base/loop.h"
#include "broker/broker.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {

class TritonApi {
 public:
  TritonApi(Loop& loop, Broker& broker, Triton& triton)
      : loop_(loop), broker_(broker), triton_(triton) {}

  // `method` is the bare name. Nothing has been received on the call yet.
  void Serve(const std::string& method, const DuplexCallPtr& call);

 private:
  void Serve(const std::string& method, const DuplexCallPtr& call, std::string request);
  void Infer(const DuplexCallPtr& call, InTritonsTerms<Relay> parsed);

  Loop& loop_;
  Broker& broker_;
  Triton& triton_;
};

}  // namespace tensorlease::daemon
