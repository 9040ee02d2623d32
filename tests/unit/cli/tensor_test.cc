// Files that real NumPy writes are tested in tests/cli. These are the ones it would not write.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "cli/elements.h"
#include "cli/inputs.h"
#include "cli/npy.h"
#include "cli/outputs.h"

namespace tensorlease::daemon {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::HasSubstr;

template <typename T>
std::string Complaint(const Result<T>& result) {
  return result ? "(accepted)" : result.error().message();
}

std::string Npy(const std::string& header, const std::string& data = "") {
  std::string file = "\x93NUMPY\x01\x00"s;
  AppendUnsigned(header.size(), 2, file);
  return file + header + data;
}

std::string Npy(const char* descr, const char* shape, const std::string& data) {
  return Npy(fmt::format("{{'descr': '{}', 'fortran_order': True, 'shape': {}}}", descr, shape),
             data);
}

v1::Tensor MakeTensor(v1::DataType datatype, const std::vector<int64_t>& shape, std::string data) {
  v1::Tensor tensor;
  tensor.set_datatype(datatype);
  tensor.mutable_shape()->Add(shape.begin(), shape.end());
  tensor.set_data(std::move(data));
  return tensor;
}

template <typename T>
bool Converts(T value, v1::DataType from, v1::DataType to) {
  std::string data(sizeof(value), '\0');
  std::memcpy(data.data(), &value, sizeof(value));
  v1::Tensor tensor = MakeTensor(from, {1}, data);
  return ConvertExactly(tensor, to).has_value();
}

TEST(Npy, ReadsHeadersOfOtherWriters) {
  for (const char* header : {"{'descr': '|u1', 'fortran_order': False, 'shape': (1L, 2L), }  \n",
                             R"({"shape":(1,2,),"descr":"u1","fortran_order":False})"}) {
    const Result<v1::Tensor> tensor = ParseNpy(Npy(header, "ab"));
    ASSERT_TRUE(tensor) << Complaint(tensor);
    EXPECT_EQ(tensor->datatype(), v1::DATA_TYPE_UINT8);
    EXPECT_THAT(tensor->shape(), ElementsAre(1, 2));
    EXPECT_EQ(tensor->data(), "ab");
  }
}

TEST(Npy, RefusesDamagedHeaders) {
  for (const char* header : {"", "{", "{}", "{'descr': '<i1', 'shape': ()}",
                             "{'descr': '<i1', 'descr': '<i1', 'shape': ()}",
                             "{'descr': '<i1', 'fortran_order': 0, 'shape': ()}",
                             "{'descr': '<i1', 'fortran_order': False, 'shape': (-1,)}",
                             "{'descr': '<i1', 'fortran_order': False, 'shape': (1 1)}",
                             "{'descr': '<i1', 'fortran_order': False, 'shape': (0.5,)}",
                             "{'descr': '<i1', 'fortran_order': False, 'shape': ((1,),)}",
                             "{'descr': '<i1', 'fortran_order': False, 'shape': (1e30,)}",
                             "{'descr': '<i1', 'fortran_order': False, 'shape': (), 'x': 1}",
                             "{'descr': '<i1', 'fortran_order': False, 'shape': ()} x"}) {
    EXPECT_THAT(Complaint(ParseNpy(Npy(header, "a"))), HasSubstr("header is damaged")) << header;
  }
  EXPECT_THAT(Complaint(ParseNpy("\x93NUMPY\x04\x00...."s)), HasSubstr("version 4.0"));
}

TEST(Npy, NeverAllocatesByTheHeaderAlone) {
  EXPECT_THAT(Complaint(ParseNpy(Npy("<f4", "(1000000000000,)", ""))), HasSubstr("truncated"));
  EXPECT_THAT(Complaint(ParseNpy(Npy("<f4", "(4611686018427387904,)", ""))), HasSubstr("large"));
  EXPECT_THAT(Complaint(ParseNpy(Npy("|S0", "(1000000000000,)", ""))), HasSubstr("large"));
  EXPECT_THAT(Complaint(ParseNpy(Npy("<U2000000000", "(1,)", ""))), HasSubstr("its type"));
  EXPECT_TRUE(ParseNpy(Npy("<f4", "(4611686018427387904, 4611686018427387904, 0)", "")));
}

TEST(Npy, EveryCutOfAFileIsCalledTruncated) {
  const std::string file = Npy(">i2", "(2, 2)", "aabbccdd");
  for (size_t size = 1; size < file.size(); ++size) {
    EXPECT_THAT(Complaint(ParseNpy(file.substr(0, size))), HasSubstr("truncated")) << size;
  }
}

TEST(Npy, AMutatedFileIsRefusedOrGivesAWholeTensor) {
  const std::vector<std::string> files = {Npy(">i2", "(2, 3)", std::string(12, 'a')),
                                          Npy("<U1", "(2, 1)", "a\0\0\0b\0\0\0"s),
                                          Npy("|S2", "(3, 0)", "")};
  const std::string letters = "0123(),' SUVfib<>\0\xff"s;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  int accepted = 0;
  for (int round = 0; round < 20'000; ++round) {
    std::string file = files[random() % files.size()];
    file[random() % file.size()] = letters[random() % letters.size()];
    file[random() % file.size()] = letters[random() % letters.size()];
    if (const Result<v1::Tensor> tensor = ParseNpy(file)) {
      ASSERT_TRUE(CheckElements(*tensor)) << testing::PrintToString(file);
      ++accepted;
    }
  }
  EXPECT_GT(accepted, 100);
}

TEST(Npy, WrittenElementsStartAtAMultipleOf64) {
  for (std::vector<int64_t> shape; shape.size() < 32; shape.push_back(10)) {
    EXPECT_EQ(FormatNpyHeader("<f4", shape).size() % 64, 0U);
  }
}

TEST(Npy, OneLongStringDoesNotBlowUpTheRest) {
  std::string data;
  AppendString(std::string(1 << 20, 'a'), data);
  data.append(4 * 9999, '\0');
  const NpyFile file = FormatNpy(MakeTensor(v1::DATA_TYPE_BYTES, {10'000}, data));
  EXPECT_TRUE(file.pickled);
  EXPECT_LT(file.bytes.size(), 2 * data.size());
}

TEST(Convert, RefusesJustTheValuesThatWouldChange) {
  using enum v1::DataType;
  EXPECT_TRUE(Converts(int64_t{INT32_MIN}, DATA_TYPE_INT64, DATA_TYPE_INT32));
  EXPECT_FALSE(Converts(int64_t{INT32_MAX} + 1, DATA_TYPE_INT64, DATA_TYPE_INT32));
  EXPECT_FALSE(Converts(int64_t{-1}, DATA_TYPE_INT64, DATA_TYPE_UINT64));
  EXPECT_FALSE(Converts(UINT64_MAX, DATA_TYPE_UINT64, DATA_TYPE_FP64));
  EXPECT_TRUE(Converts(1 << 24, DATA_TYPE_INT32, DATA_TYPE_FP32));
  EXPECT_FALSE(Converts((1 << 24) + 1, DATA_TYPE_INT32, DATA_TYPE_FP32));
  EXPECT_TRUE(Converts(1, DATA_TYPE_INT32, DATA_TYPE_BOOL));
  EXPECT_FALSE(Converts(2, DATA_TYPE_INT32, DATA_TYPE_BOOL));
  EXPECT_FALSE(Converts(0.5, DATA_TYPE_FP64, DATA_TYPE_BOOL));
  EXPECT_TRUE(Converts(0x1p63, DATA_TYPE_FP64, DATA_TYPE_UINT64));
  EXPECT_FALSE(Converts(0x1p63, DATA_TYPE_FP64, DATA_TYPE_INT64));
  EXPECT_FALSE(Converts(1e300, DATA_TYPE_FP64, DATA_TYPE_FP32));
  EXPECT_FALSE(Converts(1e-300, DATA_TYPE_FP64, DATA_TYPE_FP32));
  EXPECT_TRUE(Converts(NAN, DATA_TYPE_FP32, DATA_TYPE_FP16));
  EXPECT_FALSE(Converts(NAN, DATA_TYPE_FP32, DATA_TYPE_INT32));
  EXPECT_FALSE(Converts(INFINITY, DATA_TYPE_FP32, DATA_TYPE_INT64));
  EXPECT_TRUE(Converts(65504, DATA_TYPE_INT32, DATA_TYPE_FP16));
  EXPECT_FALSE(Converts(65536, DATA_TYPE_INT32, DATA_TYPE_FP16));
  EXPECT_FALSE(Converts(0x1p-25, DATA_TYPE_FP64, DATA_TYPE_FP16));
  EXPECT_TRUE(Converts(256, DATA_TYPE_INT32, DATA_TYPE_BF16));
  EXPECT_FALSE(Converts(257, DATA_TYPE_INT32, DATA_TYPE_BF16));
}

TEST(Elements, BytesThatDoNotMakeTheirShapeAreCaught) {
  EXPECT_TRUE(CheckElements(MakeTensor(v1::DATA_TYPE_BYTES, {1}, "\1\0\0\0a"s)));
  EXPECT_FALSE(CheckElements(MakeTensor(v1::DATA_TYPE_BYTES, {1}, "\2\0\0\0a"s)));
  EXPECT_FALSE(CheckElements(MakeTensor(v1::DATA_TYPE_BYTES, {1}, "\1\0\0\0ab"s)));
  EXPECT_FALSE(CheckElements(MakeTensor(v1::DATA_TYPE_INT32, {2}, "abcd")));
  EXPECT_FALSE(CheckElements(MakeTensor(v1::DATA_TYPE_UINT8, {-1, -1}, "a")));
  EXPECT_FALSE(CheckElements(MakeTensor(v1::DATA_TYPE_UNSPECIFIED, {1}, "")));
}

TEST(TensorText, NestsRowsAndAbridgesLargeTensors) {
  constexpr v1::DataType kType = v1::DATA_TYPE_INT8;
  EXPECT_EQ(FormatElements(MakeTensor(kType, {}, "\xff")), "-1");
  EXPECT_EQ(FormatElements(MakeTensor(kType, {1 << 30, 0}, "")), "[]");
  EXPECT_EQ(FormatElements(MakeTensor(kType, {1, 2, 2}, "\1\2\3\4")), "[[[1, 2],\n  [3, 4]]]");
  EXPECT_EQ(FormatElements(MakeTensor(kType, {1001}, "\1" + std::string(999, '\0') + "\2")),
            "[1, 0, 0, ..., 0, 0, 2]");
}

TEST(OutputFiles, NamesStayInTheFolderAndApart) {
  EXPECT_EQ(FileStem("logits:0=é"), "logits:0=é");
  EXPECT_EQ(FileStem("../a"), "%2E.%2Fa");
  EXPECT_EQ(FileStem("/a\n\0"s), "%2Fa%0A%00");
  EXPECT_NE(FileStem("a/b"), FileStem("a%2Fb"));
}

TEST(Inputs, AreSplitAfterTheLongestNameOfTheModel) {
  v1::ModelInfo model;
  model.add_inputs()->set_name("a=b");
  model.add_inputs()->set_name("a");
  const std::vector<InputArgument> inputs =
      MatchInputs({"a=./b=c.npy", "a=b=c.npy"}, model).value();
  EXPECT_EQ(inputs.at(0).spec.name(), "a");
  EXPECT_EQ(inputs.at(0).text, "./b=c.npy");
  EXPECT_EQ(inputs.at(1).spec.name(), "a=b");
  EXPECT_EQ(inputs.at(1).text, "c.npy");
  EXPECT_THAT(Complaint(MatchInputs({"a=-", "a=b=-"}, model)), HasSubstr("only one input"));
}

}  // namespace
}  // namespace tensorlease::daemon
