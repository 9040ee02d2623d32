// From a request in Triton's API to the broker's, and from the broker's response back.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "api/triton/errors.h"
#include "broker/broker.h"
#include "upstream/relay.h"

namespace tensorlease::daemon {

// What it takes to answer a request in the caller's own terms.
struct Asked {
  // The caller's name for the region that the error is about, or else for any of the request's.
  std::string NameOfLostRegion(const Error& error) const;

  Relay relay;
  v1::Sequence sequence;
  // By lease.
  std::map<uint64_t, std::string> region_names;
  // The bytes that each output in shared memory was given.
  std::map<std::string, uint64_t> rooms;
};

struct Translation {
  v1::InferRequest request;
  std::shared_ptr<Asked> asked;
};

// Takes a worker for a large request. `parsed` gets the relay that the request is in.
void ParseInferRequest(Scheduler& scheduler, std::string bytes,
                       Function<void(InTritonsTerms<Relay>)> parsed);

// Resolves the session's names for its regions. It judges only what Triton will no longer see.
InTritonsTerms<Translation> TranslateForCaller(Loop& loop, Broker& broker, const DuplexCall& call,
                                               InTritonsTerms<Relay> parsed);

inference::ModelStreamInferResponse TranslateBack(v1::InferResponse response, Asked& asked);

inline std::shared_ptr<Relay> RelayOf(const std::shared_ptr<Asked>& asked) {
  return {asked, &asked->relay};
}

}  // namespace tensorlease::daemon
