#include "broker/sequence/sequence_key.h"

#include "base/text.h"

namespace tensorlease::daemon {

SequenceId NameOf(const v1::Sequence& sequence) {
  if (sequence.has_text_id()) {
    return sequence.text_id();
  }
  return sequence.has_handle() ? sequence.handle() : sequence.id();
}

SequenceKey::SequenceKey(SessionId owner, uint32_t owner_uid, std::string model_name,
                         const v1::Sequence& sequence)
    : session(sequence.shared() ? kNoSession : owner),
      uid(owner_uid),
      model(std::move(model_name)),
      anonymous(sequence.has_handle()),
      name(NameOf(sequence)) {}

std::string SequenceKey::Describe() const {
  if (anonymous) {
    return fmt::format("the sequence on model {}", Quoted(model));
  }
  const auto* text = std::get_if<std::string>(&name);
  return fmt::format("sequence {} on model {}",
                     text != nullptr ? Quoted(*text) : std::to_string(std::get<uint64_t>(name)),
                     Quoted(model));
}

saved::Sequence::Owner SequenceKey::ToSaved() const {
  saved::Sequence::Owner owner;
  owner.set_session_id(Number(session));
  owner.set_uid(uid);
  owner.set_model(model);
  if (anonymous) {
    owner.mutable_name()->set_handle(std::get<uint64_t>(name));
  } else {
    SetId(name, *owner.mutable_name());
  }
  return owner;
}

}  // namespace tensorlease::daemon
