// Changes a protobuf message so that it stays one.

#include <cstdint>
#include <random>

#include "target.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace tensorlease::daemon {
namespace {

using google::protobuf::Message;
using google::protobuf::Reflection;
using Field = google::protobuf::FieldDescriptor;

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  void Change(Message& message) {
    const Reflection& reflection = *message.GetReflection();
    const Field* field = PickField(message);
    if (field == nullptr) {
      return;
    }
    if (Below(16) == 0) {
      reflection.ClearField(&message, field);
    } else if (field->is_repeated()) {
      ChangeList(message, field);
    } else if (field->cpp_type() == Field::CPPTYPE_MESSAGE) {
      Change(*reflection.MutableMessage(&message, field));
    } else {
      ChangeScalar(message, field);
    }
  }

 private:
  int Below(size_t limit) { return static_cast<int>(random_() % limit); }

  // Mostly one that is set, since those lead deeper.
  const Field* PickField(const Message& message) {
    std::vector<const Field*> present;
    message.GetReflection()->ListFields(message, &present);
    if (!present.empty() && Below(3) > 0) {
      return present[Below(present.size())];
    }
    const int count = message.GetDescriptor()->field_count();
    return count > 0 ? message.GetDescriptor()->field(Below(count)) : nullptr;
  }

  void ChangeList(Message& message, const Field* field) {
    const Reflection& reflection = *message.GetReflection();
    const int size = reflection.FieldSize(message, field);
    // One past the end adds an element.
    const int index = Below(size + 1);
    if (index < size && Below(8) == 0) {
      reflection.SwapElements(&message, field, index, size - 1);
      reflection.RemoveLast(&message, field);
    } else if (field->cpp_type() == Field::CPPTYPE_MESSAGE) {
      Change(index < size ? *reflection.MutableRepeatedMessage(&message, field, index)
                          : *reflection.AddMessage(&message, field));
    } else if (field->cpp_type() == Field::CPPTYPE_INT64) {
      if (index == size) {
        reflection.AddInt64(&message, field, 0);
      }
      reflection.SetRepeatedInt64(&message, field, index, static_cast<int64_t>(Number()));
    } else if (field->cpp_type() == Field::CPPTYPE_STRING) {
      if (index == size) {
        reflection.AddString(&message, field, "");
      }
      const std::string text = reflection.GetRepeatedString(message, field, index);
      reflection.SetRepeatedString(&message, field, index, Changed(text));
    }
  }

  void ChangeScalar(Message& message, const Field* field) {
    const Reflection& reflection = *message.GetReflection();
    switch (field->cpp_type()) {
      case Field::CPPTYPE_STRING:
        return reflection.SetString(&message, field, Changed(reflection.GetString(message, field)));
      case Field::CPPTYPE_BOOL:
        return reflection.SetBool(&message, field, !reflection.GetBool(message, field));
      case Field::CPPTYPE_ENUM:
        return reflection.SetEnumValue(&message, field, static_cast<int>(Number()));
      case Field::CPPTYPE_UINT32:
        return reflection.SetUInt32(&message, field, static_cast<uint32_t>(Number()));
      case Field::CPPTYPE_UINT64:
        return reflection.SetUInt64(&message, field, Number());
      case Field::CPPTYPE_INT64:
        return reflection.SetInt64(&message, field, static_cast<int64_t>(Number()));
      case Field::CPPTYPE_DOUBLE:
        return reflection.SetDouble(&message, field, static_cast<double>(Number()));
      default:
        return reflection.ClearField(&message, field);
    }
  }

  // Small, slightly negative, or next to a power of two: where arithmetic goes wrong.
  uint64_t Number() {
    return Below(2) == 0 ? Below(20) - 2 : (uint64_t{1} << Below(64)) + Below(3) - 1;
  }

  std::string Changed(std::string text) {
    constexpr size_t kMostGrowth = 32;
    const size_t size = text.size();
    text.resize(size + kMostGrowth);
    text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
    return text;
  }

  std::minstd_rand random_;
};

}  // namespace

void MutateMessage(Message& message, unsigned seed) {
  Mutator(seed).Change(message);
}

}  // namespace tensorlease::daemon
