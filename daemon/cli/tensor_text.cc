#include "cli/tensor_text.h"

#include <absl/strings/str_replace.h>
#include <fmt/format.h>

#include <vector>

#include "base/datatype.h"
#include "base/text.h"
#include "cli/elements.h"

namespace tensorlease::daemon {
namespace {

constexpr uint64_t kMostElements = 1000;
// How many are kept at each end of an axis that is cut short.
constexpr uint64_t kEdge = 3;

std::string InQuotes(std::string_view text) {
  const std::string escaped =
      absl::StrReplaceAll(std::string(text), {{"\\", "\\\\"}, {"\"", "\\\""}});
  return fmt::format("\"{}\"", Printable(escaped));
}

class Printer {
 public:
  Printer(const v1::Tensor& tensor, bool abridged)
      : tensor_(tensor), type_(FindNumberType(tensor.datatype())), abridged_(abridged) {
    if (type_ == nullptr) {
      strings_ = SplitStrings(tensor.data());
    }
  }

  // The part of the tensor that the axes before `axis` select; `position` counts such parts.
  std::string Block(int axis, uint64_t position) const {
    if (axis == tensor_.shape_size()) {
      return Element(position);
    }
    const uint64_t length = tensor_.shape(axis);
    std::vector<std::string> parts;
    for (uint64_t index = 0; index < length; ++index) {
      if (abridged_ && index == kEdge && length > 2 * kEdge) {
        parts.emplace_back("...");
        index = length - kEdge;
      }
      parts.push_back(Block(axis + 1, (position * length) + index));
    }
    const bool is_row = axis + 1 == tensor_.shape_size();
    const std::string separator = is_row ? ", " : ",\n" + std::string(axis + 1, ' ');
    return fmt::format("[{}]", fmt::join(parts, separator));
  }

 private:
  std::string Element(uint64_t position) const {
    if (type_ == nullptr) {
      return InQuotes(strings_[position]);
    }
    return type_->format(type_->load(&tensor_.data()[position * ElementSize(type_->datatype)]));
  }

  const v1::Tensor& tensor_;
  // Null for strings.
  const NumberType* type_;
  bool abridged_;
  std::vector<std::string_view> strings_;
};

}  // namespace

std::string FormatHeading(const v1::Tensor& tensor) {
  return fmt::format("{}  {}  {}", Printable(tensor.name()), DataTypeName(tensor.datatype()),
                     FormatShape(Dimensions(tensor)));
}

std::string FormatElements(const v1::Tensor& tensor) {
  const uint64_t count = ShapeProduct(Dimensions(tensor)).value_or(0);
  return count == 0 ? "[]" : Printer(tensor, count > kMostElements).Block(0, 0);
}

}  // namespace tensorlease::daemon
