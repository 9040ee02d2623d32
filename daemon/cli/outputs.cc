#include "cli/outputs.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <functional>
#include <vector>

#include "base/datatype.h"
#include "base/random.h"
#include "base/text.h"
#include "cli/elements.h"
#include "cli/npy.h"
#include "config/spelling.h"

namespace tensorlease::daemon {
namespace {

// The part of the tensor that the axes before `axis` select; `position` counts such parts.
std::string FormatBlock(const v1::Tensor& tensor, int axis, uint64_t position,
                        const std::function<std::string(uint64_t position)>& format_element) {
  constexpr uint64_t kMostElements = 1000;
  // How many are kept at each end of an axis that is cut short.
  constexpr uint64_t kEdge = 3;
  if (axis == tensor.shape_size()) {
    return format_element(position);
  }
  const uint64_t length = tensor.shape(axis);
  std::vector<std::string> parts;
  for (uint64_t index = 0; index < length; ++index) {
    if (index == kEdge && length > 2 * kEdge && ShapeProduct(ShapeOf(tensor)) > kMostElements) {
      parts.emplace_back("...");
      index = length - kEdge;
    }
    parts.push_back(FormatBlock(tensor, axis + 1, (position * length) + index, format_element));
  }
  const bool is_row = axis + 1 == tensor.shape_size();
  const std::string separator = is_row ? ", " : ",\n" + std::string(axis + 1, ' ');
  return fmt::format("[{}]", fmt::join(parts, separator));
}

Failure CannotSave(const std::filesystem::path& path, int error) {
  return Mistake("cannot save to '{}': {}", Printable(path.string()), ErrnoText(error));
}

}  // namespace

std::string FormatHeading(const v1::Tensor& tensor) {
  return fmt::format("{}  {}  {}", Printable(tensor.name()), DataTypeName(tensor.datatype()),
                     FormatShape(ShapeOf(tensor)));
}

std::string FormatElements(const v1::Tensor& tensor) {
  if (tensor.data().empty()) {
    return "[]";
  }
  if (const NumberType* type = FindNumberType(tensor.datatype())) {
    return FormatBlock(tensor, 0, 0, [&](uint64_t position) {
      return type->format(type->load(&tensor.data()[position * ElementSize(type->datatype)]));
    });
  }
  std::string_view data = tensor.data();
  const std::vector<std::string_view> strings = TakeStrings(data);
  return FormatBlock(tensor, 0, 0, [&](uint64_t position) {
    const std::string escaped =
        absl::StrReplaceAll(std::string(strings[position]), {{"\\", "\\\\"}, {"\"", "\\\""}});
    return fmt::format("\"{}\"", Printable(escaped));
  });
}

std::string FileStem(std::string_view tensor_name) {
  std::string stem;
  for (const char letter : tensor_name) {
    const bool hides_file = letter == '.' && stem.empty();
    if (letter == '/' || letter == '%' || absl::ascii_iscntrl(letter) || hides_file) {
      stem += fmt::format("%{:02X}", static_cast<uint8_t>(letter));
    } else {
      stem += letter;
    }
  }
  return stem;
}

Result<> PrepareFolder(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error || access(folder.c_str(), W_OK | X_OK) != 0) {
    return CannotSave(folder, error ? error.value() : errno);
  }
  return {};
}

Result<> SaveOutput(const v1::Tensor& tensor, const std::filesystem::path& folder,
                    std::string_view suffix) {
  const NpyFile npy = FormatNpy(tensor);
  const auto path = folder / fmt::format("{}{}.npy", FileStem(tensor.name()), suffix);
  const auto partial = folder / fmt::format(".partial-{:x}", RandomNumber());
  FILE* file = std::fopen(partial.c_str(), "wxe");
  if (file == nullptr) {
    return CannotSave(path, errno);
  }
  const bool written = std::fwrite(npy.bytes.data(), npy.bytes.size(), 1, file) == 1;
  if (std::fclose(file) != 0 || !written || std::rename(partial.c_str(), path.c_str()) != 0) {
    const int error = errno;
    unlink(partial.c_str());
    return CannotSave(path, error);
  }
  fmt::print("{}  {}{}\n", FormatHeading(tensor), Printable(path.string()),
             npy.pickled ? "  (load it with allow_pickle=True)" : "");
  return {};
}

}  // namespace tensorlease::daemon
