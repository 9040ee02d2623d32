// The files that `tensorlease infer` reads.

#include "cli/npy.h"

#include "cli/elements.h"
#include "cli/npy_header.h"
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
  return {.run = RunNpy,
          .seeds = {FormatNpyHeader({.descr = "<f4", .shape = {}}) + "1234",
                    FormatNpyHeader({.descr = "|b1", .shape = {2}}) + "\0\1"s,
                    FormatNpyHeader({.descr = "|V2", .shape = {1}}) + "12",
                    FormatNpyHeader({.descr = "|S2", .shape = {2}}) + "a\0bc"s,
                    FormatNpyHeader({.descr = "<U1", .shape = {1}}) + "\xE9\0\0\0"s,
                    FormatNpyHeader({.descr = ">i2", .fortran_order = true, .shape = {2, 3}}) +
                        "aabbccddeeff"}};
}

}  // namespace tensorlease::daemon
