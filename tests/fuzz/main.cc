// libFuzzer's hooks. TENSORLEASE_FUZZ_TARGET picks the target; without it, their names are printed.
// The first argument is the corpus, a folder to which the target's seeds are added.

#include <google/protobuf/stubs/logging.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <span>

#include "target.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace tensorlease::daemon {
namespace {

const std::map<std::string_view, FuzzTarget (*)()> kTargets = {
    {"frames", FramesTarget},
    {"grpc-calls", GrpcCallsTarget},
    {"requests", RequestsTarget},
    {"layouts", LayoutsTarget},
    {"strings", StringsTarget},
    {"http-replies", HttpRepliesTarget},
    {"grpc-replies", GrpcRepliesTarget},
    {"upstream-errors", UpstreamErrorsTarget},
    {"saved-state", SavedStateTarget},
    {"npy", NpyTarget},
};

FuzzTarget target;

void ChooseTarget() {
  const char* name = std::getenv("TENSORLEASE_FUZZ_TARGET");
  if (name != nullptr && kTargets.contains(name)) {
    target = kTargets.at(name)();
    return;
  }
  if (name != nullptr) {
    fmt::print(stderr, "There is no fuzz target '{}'. These are the targets:\n", name);
  }
  for (const auto& [known, make] : kTargets) {
    fmt::print("{}\n", known);
  }
  std::exit(name == nullptr ? EXIT_SUCCESS : EXIT_FAILURE);
}

void SowSeeds(const std::filesystem::path& corpus) {
  Expect(!target.seeds.empty(), "a target has seeds");
  for (size_t index = 0; index < target.seeds.size(); ++index) {
    Expect(target.run(target.seeds[index]), "every seed is valid input");
    std::ofstream(corpus / fmt::format("seed-{}", index)) << target.seeds[index];
  }
}

void Initialise(std::span<char*> arguments) {
  google::protobuf::SetLogHandler(nullptr);
  ChooseTarget();
  if (arguments.size() > 1 && std::filesystem::is_directory(arguments[1])) {
    SowSeeds(arguments[1]);
  }
}

// Changing a message's bytes mostly breaks its framing, which tests only protobuf.
size_t Mutate(std::span<uint8_t> room, size_t size, unsigned seed) {
  if (target.prototype != nullptr) {
    const std::unique_ptr<google::protobuf::Message> message(target.prototype->New());
    if (message->ParseFromArray(room.data(), static_cast<int>(size))) {
      MutateMessage(*message, seed);
      if (message->SerializeToArray(room.data(), static_cast<int>(room.size()))) {
        return message->ByteSizeLong();
      }
    }
  }
  return LLVMFuzzerMutate(room.data(), size, room.size());
}

}  // namespace
}  // namespace tensorlease::daemon

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  tensorlease::daemon::Initialise({*arguments, static_cast<size_t>(*count)});
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  return tensorlease::daemon::Mutate({data, max_size}, size, seed);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tensorlease::daemon::target.run({reinterpret_cast<const char*>(data), size});
  return 0;
}
