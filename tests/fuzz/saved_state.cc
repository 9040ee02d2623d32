// The file that the last daemon left.

#include <algorithm>
#include <boost/crc.hpp>
#include <filesystem>

#include "config/read_file.h"
#include "state/state_file.h"
#include "target.h"

namespace tensorlease::daemon {
namespace {

std::string Encoded(uint32_t number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string Checksum(std::string_view bytes) {
  boost::crc_32_type crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return Encoded(crc.checksum());
}

// The input is tried as a file, and also as a record's payload, since no mutation gets past a
// checksum.
bool RunSavedState(std::string_view input) {
  const std::string length = Encoded(input.size());
  const std::string record = length + Checksum(length) + Checksum(input) + std::string(input);
  bool accepted = false;
  for (const std::string& file : {std::string(input), StateHeader() + record}) {
    const Result<SavedItems> items = ParseState(file);
    if (!Accepted(items)) {
      continue;
    }
    accepted = true;
    const size_t cut = std::max(StateHeader().size(), file.size() * 2 / 3);
    Expect(ParseState(file.substr(0, cut)).has_value(), "a file that a kill cut short is good");
    std::string rewritten = StateHeader();
    for (const auto& [key, item] : *items) {
      rewritten += StateRecord(key, &item);
    }
    const Result<SavedItems> again = ParseState(rewritten);
    Expect(again && again->size() == items->size(), "what was read can be saved again");
  }
  return accepted;
}

}  // namespace

FuzzTarget SavedStateTarget() {
  FuzzTarget target = {.run = RunSavedState};
  for (const auto& sample : std::filesystem::directory_iterator(TENSORLEASE_STATE_SAMPLES)) {
    if (sample.path().extension() != ".state") {
      continue;
    }
    const std::string file =
        ReadFile(sample.path(), [](std::string_view) { return false; }).value();
    target.seeds.push_back(file);
    const SavedItems items = ParseState(file).value();
    for (const auto& [key, item] : items) {
      saved::Change change;
      change.set_key(key);
      *change.mutable_item() = item;
      target.seeds.push_back(change.SerializeAsString());
    }
  }
  return target;
}

}  // namespace tensorlease::daemon
