#include "cli/elements.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/datatype.h"
#include "base/text.h"

namespace tensorlease::daemon {
namespace {

static_assert(std::endian::native == std::endian::little);
static_assert(std::numeric_limits<ExactNumber>::digits >= 64);

constexpr size_t kPrefixSize = 4;

// The arguments are as in numeric_limits.
template <int kDigits, int kMinExponent>
ExactNumber RoundToDigits(ExactNumber value) {
  if (!std::isnormal(value)) {
    return value;
  }
  const int last_digit = std::max(std::ilogb(value) + 1, kMinExponent) - kDigits;
  return std::ldexp(std::nearbyint(std::ldexp(value, -last_digit)), last_digit);
}

template <typename T>
struct Native {
  using Limits = std::numeric_limits<T>;
  static constexpr auto kRound =
      Limits::is_integer ? nullptr : RoundToDigits<Limits::digits, Limits::min_exponent>;

  static ExactNumber Load(const char* element) {
    // NumPy takes any byte but 0 as true, and C++ does not.
    std::conditional_t<std::is_same_v<T, bool>, uint8_t, T> value = {};
    std::memcpy(&value, element, sizeof(value));
    return static_cast<T>(value);
  }

  static bool Store(ExactNumber value, char* element) {
    const bool castable = std::isfinite(value) ? value >= Limits::lowest() && value <= Limits::max()
                                               : Limits::has_infinity;
    if (!castable) {
      return false;
    }
    const auto stored = static_cast<T>(value);
    std::memcpy(element, &stored, sizeof(stored));
    return stored == value || std::isnan(value);
  }

  static std::string Format(ExactNumber value) { return fmt::format("{}", static_cast<T>(value)); }
};

// FP16 and BF16, for which C++20 has no types: a sign, an exponent and a fraction in 16 bits.
template <int kFractionBits>
struct Half {
  static constexpr int kSign = 1 << 15;
  static constexpr int kHiddenBit = 1 << kFractionBits;
  static constexpr int kNotFinite = (kSign - 1) >> kFractionBits;
  static constexpr int kBias = kNotFinite / 2;
  static constexpr auto kRound = RoundToDigits<kFractionBits + 1, 2 - kBias>;

  static ExactNumber Load(const char* element) {
    const auto bits = static_cast<int>(LoadUnsigned({element, 2}));
    const int exponent = (bits >> kFractionBits) & kNotFinite;
    const int fraction = bits % kHiddenBit;
    double magnitude = fraction == 0 ? INFINITY : NAN;
    if (exponent != kNotFinite) {
      const int significand = exponent == 0 ? fraction : kHiddenBit + fraction;
      magnitude = std::ldexp(significand, std::max(exponent, 1) - kBias - kFractionBits);
    }
    return (bits & kSign) != 0 ? -magnitude : magnitude;
  }

  static bool Store(ExactNumber value, char* element) {
    int bits = (kNotFinite << kFractionBits) + (std::isnan(value) ? kHiddenBit / 2 : 0);
    if (std::isfinite(value)) {
      const int exponent = value == 0 ? 1 : std::max(std::ilogb(value) + kBias, 1);
      const ExactNumber significand = std::ldexp(std::abs(value), kFractionBits + kBias - exponent);
      if (exponent >= kNotFinite || significand != std::floor(significand)) {
        return false;
      }
      // The hidden bit, where there is one, carries into the exponent.
      bits = ((exponent - 1) << kFractionBits) + static_cast<int>(significand);
    }
    return Native<uint16_t>::Store(std::signbit(value) ? bits + kSign : bits, element);
  }

  static std::string Format(ExactNumber value) { return Native<float>::Format(value); }
};

template <typename Codec>
constexpr NumberType Row(v1::DataType datatype, std::string_view code, std::string_view name) {
  return {datatype, code, name, Codec::Load, Codec::Store, Codec::kRound, Codec::Format};
}

constexpr std::array kNumberTypes = {
    Row<Native<bool>>(v1::DATA_TYPE_BOOL, "b1", "bool"),
    Row<Native<uint8_t>>(v1::DATA_TYPE_UINT8, "u1", "uint8"),
    Row<Native<uint16_t>>(v1::DATA_TYPE_UINT16, "u2", "uint16"),
    Row<Native<uint32_t>>(v1::DATA_TYPE_UINT32, "u4", "uint32"),
    Row<Native<uint64_t>>(v1::DATA_TYPE_UINT64, "u8", "uint64"),
    Row<Native<int8_t>>(v1::DATA_TYPE_INT8, "i1", "int8"),
    Row<Native<int16_t>>(v1::DATA_TYPE_INT16, "i2", "int16"),
    Row<Native<int32_t>>(v1::DATA_TYPE_INT32, "i4", "int32"),
    Row<Native<int64_t>>(v1::DATA_TYPE_INT64, "i8", "int64"),
    Row<Half<10>>(v1::DATA_TYPE_FP16, "f2", "float16"),
    Row<Native<float>>(v1::DATA_TYPE_FP32, "f4", "float32"),
    Row<Native<double>>(v1::DATA_TYPE_FP64, "f8", "float64"),
    // NumPy has no such type, so it saves that of ml_dtypes as two raw bytes.
    Row<Half<7>>(v1::DATA_TYPE_BF16, "V2", "ml_dtypes.bfloat16"),
};

}  // namespace

const NumberType* FindNumberType(v1::DataType datatype) {
  const auto* type = std::ranges::find(kNumberTypes, datatype, &NumberType::datatype);
  return type == kNumberTypes.end() ? nullptr : type;
}

const NumberType* FindNumberType(std::string_view npy_code) {
  const auto* type = std::ranges::find(kNumberTypes, npy_code, &NumberType::npy_code);
  return type == kNumberTypes.end() ? nullptr : type;
}

std::optional<uint64_t> ShapeProduct(Shape shape, uint64_t element_size) {
  uint64_t product = std::ranges::count(shape, 0) > 0 ? 0 : element_size;
  for (const int64_t dimension : shape) {
    if (dimension < 0 || __builtin_mul_overflow(product, dimension, &product)) {
      return std::nullopt;
    }
  }
  return product;
}

Result<> CheckElements(const v1::Tensor& tensor) {
  const uint64_t size = ElementSize(tensor.datatype());
  bool is_exact = size != 0 && ShapeProduct(ShapeOf(tensor), size) == tensor.data().size();
  if (tensor.datatype() == v1::DATA_TYPE_BYTES) {
    std::string_view rest = tensor.data();
    is_exact = ShapeProduct(ShapeOf(tensor)) == TakeStrings(rest).size() && rest.empty();
  }
  if (!is_exact) {
    return Fail(v1::REASON_TENSOR_MISMATCH, "the {} bytes of {} are not a {} tensor of shape {}.",
                tensor.data().size(), Quoted(tensor.name()), DataTypeName(tensor.datatype()),
                FormatShape(ShapeOf(tensor)));
  }
  return {};
}

std::vector<std::string_view> TakeStrings(std::string_view& data) {
  std::vector<std::string_view> strings;
  while (data.size() >= kPrefixSize) {
    const size_t length = LoadUnsigned(data.substr(0, kPrefixSize));
    if (length > data.size() - kPrefixSize) {
      break;
    }
    strings.push_back(data.substr(kPrefixSize, length));
    data.remove_prefix(kPrefixSize + length);
  }
  return strings;
}

void AppendString(std::string_view element, std::string& data) {
  AppendUnsigned(element.size(), kPrefixSize, data);
  data += element;
}

std::string FormatIndex(Shape shape, uint64_t position) {
  std::vector<int64_t> index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    index[axis] = static_cast<int64_t>(position % shape[axis]);
    position /= shape[axis];
  }
  return FormatShape(index);
}

uint32_t LoadUnsigned(std::string_view bytes) {
  uint32_t value = 0;
  bytes.copy(reinterpret_cast<char*>(&value), sizeof(value));
  return value;
}

void AppendUnsigned(uint32_t value, size_t byte_count, std::string& bytes) {
  bytes.append(reinterpret_cast<const char*>(&value), std::min(byte_count, sizeof(value)));
}

}  // namespace tensorlease::daemon
