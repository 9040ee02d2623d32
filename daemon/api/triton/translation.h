// Translates a request in Triton's API into a native one, whose slices and sequence the broker can
// see.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "api/triton/errors.h"
#include "broker/broker.h"
#include "inference/inference.pb.h"

namespace tensorlease::daemon {

// Copying up to this many bytes is faster than handing the work to a worker.
inline constexpr size_t kMostBytesCopiedOnLoop = size_t{1} << 20;

struct ParsedRequest {
  inference::ModelInferRequest request;
  size_t bytes = 0;
};

// The parts of the client's request that are needed to forward it and to word the response.
struct Asked {
  // The caller's name for the region that the error is about, or else for any of the request's.
  std::string NameOfLostRegion(const Error& error) const;

  // See Submission::original.
  ParsedRequest original;
  Headers headers;
  // Whether the translated request says everything that `original` does.
  bool is_plain = false;
  // The caller is the accelerator, which has leases of its own. The other two are as in
  // relay.proto.
  bool has_leases = false;
  bool is_repeatable = false;
  bool from_http = false;
  // Stands for the caller's stream, whose requests to one model stay in order. 0 if there is none.
  uint64_t channel = 0;
  // As in Submission.
  bool may_leave_channel = false;
  v1::Sequence sequence;
  // The caller's name for each region, by lease id.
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

// Resolves the session's region names. It validates only the parameters that it removes.
// The broker counts what it refuses.
InTritonsTerms<Translation> Translate(Broker& broker, const Session& session,
                                      ParsedRequest original, Headers headers);
// The same, in the session of the caller's process.
InTritonsTerms<Translation> TranslateForCaller(Loop& loop, Broker& broker, const GrpcCall& call,
                                               InTritonsTerms<ParsedRequest> parsed);

}  // namespace tensorlease::daemon
