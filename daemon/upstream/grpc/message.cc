#include "upstream/grpc/message.h"

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/wire_format_lite.h>
#include <malloc.h>

#include <array>
#include <tuple>
#include <utility>

#include "base/scheduler.h"

namespace tensorlease::daemon {
namespace {

namespace io = google::protobuf::io;
using WireFormat = google::protobuf::internal::WireFormatLite;

uint32_t TagOfBytes(int field) {
  return WireFormat::MakeTag(field, WireFormat::WIRETYPE_LENGTH_DELIMITED);
}

// Reads the pieces, and frees each when it has moved on to the next.
class PieceReader final : public io::ZeroCopyInputStream {
 public:
  explicit PieceReader(std::vector<grpc::Slice>& pieces) : pieces_(pieces) {}

  bool Next(const void** data, int* size) override {
    while (index_ < pieces_.size() && offset_ == pieces_[index_].size()) {
      FreePiece();
    }
    if (index_ == pieces_.size()) {
      return false;
    }
    *data = pieces_[index_].begin() + offset_;
    *size = static_cast<int>(pieces_[index_].size() - offset_);
    offset_ += *size;
    return true;
  }

  void BackUp(int count) override { offset_ -= count; }

  bool Skip(int count) override {
    const void* data = nullptr;
    int size = 0;
    while (count > 0 && Next(&data, &size)) {
      count -= size;
    }
    BackUp(std::max(-count, 0));
    return count <= 0;
  }

  int64_t ByteCount() const override { return static_cast<int64_t>(freed_ + offset_); }

 private:
  void FreePiece() {
    // The pieces are small, so malloc would keep their pages for good.
    constexpr size_t kTrimBytes = size_t{32} << 20;
    pieces_[index_++] = {};
    const size_t before = std::exchange(freed_, freed_ + std::exchange(offset_, 0));
    if (before / kTrimBytes != freed_ / kTrimBytes) {
      malloc_trim(0);
    }
  }

  std::vector<grpc::Slice>& pieces_;
  size_t index_ = 0;
  size_t offset_ = 0;
  size_t freed_ = 0;
};

}  // namespace

GrpcMessage::GrpcMessage(const Message& message) {
  const grpc::Slice& piece = pieces_.emplace_back(message.ByteSizeLong());
  message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(piece.begin()));
}

GrpcMessage::GrpcMessage(std::string serialised) {
  auto* owned = new std::string(std::move(serialised));
  const auto destroy = [](void* bytes) { delete static_cast<std::string*>(bytes); };
  pieces_.emplace_back(owned->data(), owned->size(), destroy, owned);
}

GrpcMessage::GrpcMessage(grpc::ByteBuffer& received) {
  // A call that failed has no message, and so no pieces.
  std::ignore = received.Dump(&pieces_);
  received.Clear();
}

void GrpcMessage::AddFieldHeader(int field, uint64_t size) {
  using Coder = io::CodedOutputStream;
  std::array<uint8_t, 16> header{};
  const uint8_t* end =
      Coder::WriteVarint64ToArray(size, Coder::WriteTagToArray(TagOfBytes(field), header.data()));
  pieces_.emplace_back(header.data(), end - header.data());
}

void GrpcMessage::AddBytes(int field, std::string_view bytes) {
  AddFieldHeader(field, bytes.size());
  pieces_.emplace_back(bytes.data(), bytes.size());
}

void GrpcMessage::AddZeros(int field, uint64_t count) {
  // Nothing writes to it. As a constant it would take up room in the program's file.
  static std::array<char, size_t{1} << 20> zeros;
  AddFieldHeader(field, count);
  for (uint64_t added = 0; added < count; added += zeros.size()) {
    pieces_.emplace_back(zeros.data(), std::min<uint64_t>(zeros.size(), count - added),
                         grpc::Slice::STATIC_SLICE);
  }
}

size_t GrpcMessage::Size() const {
  size_t size = 0;
  for (const grpc::Slice& piece : pieces_) {
    size += piece.size();
  }
  return size;
}

bool GrpcMessage::ParseInto(Message& message) {
  PieceReader reader(pieces_);
  return message.ParseFromZeroCopyStream(&reader);
}

// Protobuf's own parser grows a long string by doubling it.
bool GrpcMessage::ParseInto(Message& message, int field, Strings& values) {
  const size_t size = Size();
  if (size <= kLargeMessageBytes) {
    return ParseInto(message);
  }
  PieceReader reader(pieces_);
  io::CodedInputStream input(&reader);
  input.PushLimit(static_cast<int>(size));
  std::string rest;
  {
    io::StringOutputStream rest_stream(&rest);
    io::CodedOutputStream rest_writer(&rest_stream);
    while (const uint32_t tag = input.ReadTag()) {
      if (!(tag == TagOfBytes(field) ? WireFormat::ReadBytes(&input, values.Add())
                                     : WireFormat::SkipField(&input, tag, &rest_writer))) {
        return false;
      }
    }
  }
  return input.ConsumedEntireMessage() && message.MergeFromString(rest);
}

}  // namespace tensorlease::daemon
