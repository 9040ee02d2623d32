// The files that `tensorlease infer` reads.

#include "cli/npy.h"

#include "cli/elements.h"
#include "target.h"

namespace tensorlease::daemon {
namespace {

bool RunNpy(std::string_view input) {
  const Result<v1::Tensor> tensor = ParseNpy(input);
  if (!Accepted(tensor)) {
    return false;
  }
  Expect(CheckElements(*tensor).has_value(), "an array's bytes are those of its type and shape");
  const NpyFile saved = FormatNpy(*tensor);
  if (!saved.pickled && tensor->datatype() != v1::DATA_TYPE_BF16) {
    const Result<v1::Tensor> again = ParseNpy(saved.bytes);
    Expect(again && again->SerializeAsString() == tensor->SerializeAsString(),
           "an array is the same when saved and read again");
  }
  return true;
}

}  // namespace

FuzzTarget NpyTarget() {
  using std::string_literals::operator""s;
  const auto header = [](const char* descr, const std::vector<int64_t>& shape) {
    return FormatNpyHeader(descr, shape);
  };
  std::string fortran = header(">i2", {2, 3});
  fortran.replace(fortran.find("False"), 5, "True ");
  return {.run = RunNpy,
          .seeds = {header("<f4", {}) + "1234", header("|b1", {2}) + "\0\1"s,
                    header("|V2", {1}) + "12", header("|S2", {2}) + "a\0bc"s,
                    header("<U1", {1}) + "\xE9\0\0\0"s, fortran + "aabbccddeeff"}};
}

}  // namespace tensorlease::daemon
