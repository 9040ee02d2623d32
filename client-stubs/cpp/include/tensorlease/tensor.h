#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "tensorlease/datatype.h"
#include "tensorlease/handle.h"

namespace tensorlease {

// A span that keeps its lease mapped and out of the pool. A std::span or pointer that is taken from
// it is valid only as long as the View.
template <typename T>
class View {
 public:
  using value_type = std::remove_const_t<T>;
  using iterator = T*;
  using const_iterator = T*;

  View() = default;
  View(std::shared_ptr<T> data, std::size_t size) : data_(std::move(data)), size_(size) {}

  T* data() const { return data_.get(); }
  std::size_t size() const { return data_ ? size_ : 0; }
  bool empty() const { return size() == 0; }
  T* begin() const { return data(); }
  T* end() const { return data() + size(); }
  T& operator[](std::size_t index) const { return data()[index]; }

  // For passing a temporary to a function. std::span itself converts from all other views.
  operator std::span<T>() const&&
    requires(!std::is_const_v<T>)
  {
    return {data(), size()};
  }

 private:
  std::shared_ptr<T> data_;
  std::size_t size_ = 0;
};

// A type, a shape and a reference to row-major elements in your memory, a lease or a GPU. Copying a
// Tensor does not copy its elements.
//
// Access to a tensor in a lease first waits for conflicting requests. Reading waits for those that
// write it, and writing also waits for those that read it. Writing does not wait for a request that
// timed out or was cancelled. It goes to a private copy, which the next request copies in.
class Tensor : public internal::Handle<const internal::TensorState> {
 public:
  using Handle::Handle;

  // Borrows a vector, array or span, which must outlive the tensor. Takes over a temporary.
  template <std::ranges::contiguous_range Range>
    requires Element<std::ranges::range_value_t<Range>>
  Tensor(Range&& values, Shape shape) {
    constexpr DataType kDataType = DataTypeOf<std::ranges::range_value_t<Range>>();
    if constexpr (std::ranges::borrowed_range<Range>) {
      *this = FromBytes(kDataType, std::move(shape), std::as_bytes(std::span(values)));
    } else {
      auto kept = std::make_shared<std::remove_cvref_t<Range>>(std::forward<Range>(values));
      *this = FromBytes(kDataType, std::move(shape), std::as_bytes(std::span(*kept)), kept);
    }
  }

  // Borrows bytes of any type. If an `owner` is given, the tensor keeps it.
  static Tensor FromBytes(DataType datatype, Shape shape, std::span<const std::byte> bytes,
                          std::shared_ptr<const void> owner = nullptr);
  // Copies strings, which may hold any bytes.
  static Tensor FromStrings(const std::vector<std::string>& strings, Shape shape);
  // Borrows memory of the GPU that has this ordinal in this process.
  static Tensor FromDevice(DataType datatype, Shape shape, const void* pointer, int device = 0);

  DataType datatype() const;
  Shape shape() const;
  std::size_t element_count() const;
  std::size_t byte_size() const;
  // The ordinal of its GPU in this process, or nullopt for host memory.
  std::optional<int> device() const;
  // The lease that it is in, if any. Such a tensor can be any model's input without a copy.
  std::optional<std::uint64_t> lease_id() const;

  // The elements in place, in host memory. T must be the tensor's own type: nothing is cast.
  template <Element T>
  View<const T> Values() const {
    return {Reach<const T>(Side::kHost), element_count()};
  }
  template <Element T>
  View<T> MutableValues() const {
    return {Reach<T>(Side::kHost), element_count()};
  }
  View<const std::byte> Bytes() const;
  View<std::byte> MutableBytes() const;

  // The elements in place, on a GPU. The pointer keeps the lease as a View does. T is the
  // tensor's type or void, and const if you only read.
  template <typename T = void>
  std::shared_ptr<T> DevicePointer() const {
    return Reach<T>(Side::kDevice);
  }

  // These copy the elements, from host or GPU memory.
  template <Element T>
  std::vector<T> ToVector() const {
    const View<const T> values = OnHost().Values<T>();
    return std::vector<T>(values.begin(), values.end());
  }
  std::vector<std::string> ToStrings() const;

  // Copies the elements of a tensor of the same type and shape. Each may be in host or GPU memory,
  // and the two may overlap.
  void CopyFrom(const Tensor& source) const;

  // One line of text that lets another process of this user Attach to a tensor in a host lease.
  // The lease is then never pooled, since that process might go on writing.
  std::string Share() const;

 private:
  enum class Side : std::uint8_t { kHost, kDevice };

  template <typename T>
  std::shared_ptr<T> Reach(Side side) const {
    std::optional<DataType> datatype;
    if constexpr (!internal::OneOf<T, void, std::byte>) {
      datatype = DataTypeOf<T>();
    }
    return std::static_pointer_cast<T>(Reach(side, datatype, !std::is_const_v<T>));
  }
  std::shared_ptr<void> Reach(Side side, std::optional<DataType> datatype, bool writes) const;
  Tensor OnHost() const;
};

// Maps a tensor that its owner has shared, to fill or read it. Needs no daemon and no client. Only
// the owner infers and releases, and only the owner knows when a request is using the memory.
Tensor Attach(std::string_view handle);

}  // namespace tensorlease
