// A serialised message, in the pieces in which gRPC sends and receives it. Tensors go in and come
// out one by one, so that a large message is never in memory twice.
#pragma once

#include <google/protobuf/message_lite.h>
#include <google/protobuf/repeated_ptr_field.h>
#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tensorlease::daemon {

// Every operation except moves and ToBuffer takes time proportional to the message's size.
class GrpcMessage {
 public:
  using Message = google::protobuf::MessageLite;
  using Strings = google::protobuf::RepeatedPtrField<std::string>;

  explicit GrpcMessage(const Message& message);
  explicit GrpcMessage(std::string serialised);
  // Empties the buffer.
  explicit GrpcMessage(grpc::ByteBuffer& received);

  // Both add a value to a repeated field of bytes. Zeros take no memory.
  void AddBytes(int field, std::string_view bytes);
  void AddZeros(int field, uint64_t count);

  size_t Size() const;
  grpc::ByteBuffer ToBuffer() const { return {pieces_.data(), pieces_.size()}; }

  // Both free the pieces as they go, and return false if the bytes are no such message.
  bool ParseInto(Message& message);
  // `values` is the message's repeated field of that number. Each gets exactly the room it needs.
  bool ParseInto(Message& message, int field, Strings& values);

 private:
  void AddFieldHeader(int field, uint64_t size);

  std::vector<grpc::Slice> pieces_;
};

}  // namespace tensorlease::daemon
