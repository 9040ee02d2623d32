#pragma once

#include <compare>
#include <cstdint>
#include <string>

#include "broker/ids.h"
#include "broker/journal.h"

namespace tensorlease::daemon {

// The caller's id or handle.
SequenceId NameOf(const v1::Sequence& sequence);

void SetId(const SequenceId& id, auto& message) {
  if (const auto* text = std::get_if<std::string>(&id)) {
    message.set_text_id(*text);
  } else {
    message.set_id(std::get<uint64_t>(id));
  }
}

// A sequence as its owner names it.
struct SequenceKey {
  SequenceKey(SessionId owner, uint32_t owner_uid, std::string model_name,
              const v1::Sequence& sequence);
  auto operator<=>(const SequenceKey&) const = default;

  bool IsShared() const { return session == kNoSession; }
  std::string Describe() const;
  saved::Sequence::Owner ToSaved() const;
  std::string InJournal() const { return "sequence " + ToSaved().SerializeAsString(); }

  SessionId session;
  uint32_t uid;
  std::string model;
  // Whether `name` is a handle, so that the id is the daemon's to pick.
  bool anonymous;
  SequenceId name;
};

}  // namespace tensorlease::daemon
