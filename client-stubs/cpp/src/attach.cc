// Sharing a tensor with another process. Its handle is one line of words:
//
//     tensorlease-1 PATH OFFSET BYTE_SIZE DATATYPE DIMENSION...
#include <algorithm>
#include <array>
#include <sstream>

#include "messages.h"
#include "tensor_state.h"
#include "tensorlease/tensor.h"

namespace tensorlease {
namespace {

using internal::Refusal;

constexpr std::string_view kFormat = "tensorlease-1";
constexpr std::string_view kSharedMemory = "/dev/shm/";

struct SharedTensor {
  std::string path;
  std::int64_t offset = 0;
  std::int64_t byte_size = 0;
  DataType datatype{};
  Shape shape;
};

DataType DataTypeNamed(const std::string& name) {
  for (auto number = static_cast<int>(DataType::kBool); number <= static_cast<int>(DataType::kBf16);
       ++number) {
    if (ToString(static_cast<DataType>(number)) == name) {
      return static_cast<DataType>(number);
    }
  }
  return DataType::kUnspecified;
}

bool IsConsistent(const SharedTensor& shared) {
  const bool in_shared_memory = shared.path.starts_with(kSharedMemory) &&
                                shared.path.find('/', kSharedMemory.size()) == std::string::npos;
  if (!in_shared_memory || shared.offset < 0 || shared.byte_size < 0) {
    return false;
  }
  const std::size_t needed = internal::ByteSize(shared.datatype, shared.shape);
  return shared.datatype == DataType::kBytes || (std::cmp_equal(needed, shared.byte_size) &&
                                                 shared.offset % ElementSize(shared.datatype) == 0);
}

std::optional<SharedTensor> Parse(std::string_view handle) {
  std::istringstream words{std::string(handle)};
  words.imbue(std::locale::classic());
  SharedTensor shared;
  std::string format;
  std::string type_name;
  words >> format >> shared.path >> shared.offset >> shared.byte_size >> type_name;
  shared.datatype = DataTypeNamed(type_name);
  if (format != kFormat || shared.datatype == DataType::kUnspecified) {
    return std::nullopt;
  }
  for (std::int64_t dimension = 0; words >> dimension;) {
    shared.shape.push_back(dimension);
  }
  return words.eof() && IsConsistent(shared) ? std::optional(shared) : std::nullopt;
}

}  // namespace

std::string Tensor::Share() const {
  const internal::TensorState& state = *StateOf(*this);
  if (!state.lease || state.gpu != nullptr) {
    throw Refusal(Reason::kInvalidRequest, "only a tensor in a host lease can be shared");
  }
  state.AwaitAccess(/*writes=*/true);
  state.lease->reusable = false;
  // The other process writes to the lease directly, so no private copy may overwrite it later.
  const std::array access{state.ToAccess(/*writes=*/true)};
  state.lease->pins->Await(access);
  state.lease->private_copy.CopyToLease(access);

  std::ostringstream handle;
  handle.imbue(std::locale::classic());
  handle << kFormat << ' ' << state.lease->info.path << ' ' << state.ToAccess(true).offset << ' '
         << state.byte_size << ' ' << ToString(state.datatype);
  for (const std::int64_t dimension : state.shape) {
    handle << ' ' << dimension;
  }
  return handle.str();
}

Tensor Attach(std::string_view handle) {
  const std::optional<SharedTensor> shared = Parse(handle);
  if (!shared) {
    throw Refusal(Reason::kInvalidRequest,
                  internal::Quoted(handle) + " is not a handle from Tensor::Share");
  }
  const auto offset = static_cast<std::size_t>(shared->offset);
  const auto byte_size = static_cast<std::size_t>(shared->byte_size);
  const auto mapping = internal::MapFile(shared->path, std::max<std::size_t>(offset + byte_size, 1),
                                         internal::Whose::kAnothers);
  return internal::MakeTensor({.datatype = shared->datatype,
                               .shape = shared->shape,
                               .data = mapping.get() + offset,
                               .byte_size = byte_size,
                               .writable = true,
                               .attached = true,
                               .owner = mapping});
}

}  // namespace tensorlease
