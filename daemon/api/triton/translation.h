// From a request in Triton's API to one whose slices and sequence the daemon can see.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "api/triton/errors.h"
#include "broker/broker.h"
#include "inference/inference.pb.h"

namespace tensorlease::daemon {

// A plain copy of so many bytes takes less time than waking a worker and being woken by it.
inline constexpr size_t kMostBytesCopiedOnLoop = size_t{1} << 20;

struct ParsedRequest {
  inference::ModelInferRequest request;
  size_t bytes = 0;
};

// What it takes to send a request on, and to answer it in the caller's own terms.
struct Asked {
  // The caller's name for the region that the error is about, or else for any of the request's.
  std::string NameOfLostRegion(const Error& error) const;

  // As in Submission.
  ParsedRequest original;
  Headers headers;
  // Nothing is left in `original` that the translated request does not say.
  bool is_plain = false;
  // The caller is an HTTP client, under the accelerator.
  bool from_http = false;
  v1::Sequence sequence;
  // By lease.
  std::map<uint64_t, std::string> region_names;
  // The bytes that each output in shared memory was given.
  std::map<std::string, uint64_t> rooms;
};

struct Translation {
  v1::InferRequest request;
  Asked asked;
};

// Takes a worker for a large request.
void ParseInferRequest(Scheduler& scheduler, std::string bytes,
                       Function<void(InTritonsTerms<ParsedRequest>)> parsed);

// Resolves the session's names for its regions. It judges only what Triton will no longer see.
// The broker counts what it refuses.
InTritonsTerms<Translation> Translate(Broker& broker, const Session& session,
                                      ParsedRequest original, Headers headers);
// The same, in the session of the caller's process.
InTritonsTerms<Translation> TranslateForCaller(Loop& loop, Broker& broker, const GrpcCall& call,
                                               InTritonsTerms<ParsedRequest> parsed);

}  // namespace tensorlease::daemon
