// Triton's own gRPC API on the daemon's socket, so that existing programs need only a new address.
// The calling process is the session. Calls about shared memory and inference are translated onto
// the broker; all others go to Triton as they came.
#pragma once

#include <string>
#include <string_view>

#include "api/inference.h"
#include "api/triton/translation.h"

namespace tensorlease::daemon {

class TritonApi {
 public:
  explicit TritonApi(InferenceContext& context) : context_(context) {}

  // `method` is the bare name. Nothing has been received on the call yet.
  void Serve(const std::string& method, const DuplexCallPtr& call);

 private:
  void Serve(const std::string& method, const DuplexCallPtr& call, std::string request);
  void Infer(const DuplexCallPtr& call, InTritonsTerms<ParsedRequest> parsed);

  InferenceContext& context_;
};

}  // namespace tensorlease::daemon
