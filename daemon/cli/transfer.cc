#include "cli/transfer.h"

#include <algorithm>

namespace tensorlease::daemon {
namespace {

// Well below the API's limit on a request. Inline tensors need no room in /dev/shm.
constexpr uint64_t kMostInline = uint64_t{16} << 20;
constexpr uint64_t kChunkSize = uint64_t{2} << 20;

Result<> MoveToLease(Connection& connection, const std::string& session, v1::Tensor& input) {
  const std::string data = std::move(*input.mutable_data());
  v1::LeaseRequest lease_request;
  lease_request.set_session(session);
  lease_request.set_byte_size(data.size());
  auto leased = connection.Lease(lease_request);
  RETURN_IF_ERROR(leased);

  v1::WriteRequest write;
  write.set_session(session);
  write.set_lease_id(leased->leases().at(0).id());
  for (uint64_t offset = 0; offset < data.size(); offset += kChunkSize) {
    write.set_offset(offset);
    write.set_data(data.substr(offset, kChunkSize));
    RETURN_IF_ERROR(connection.Write(write));
  }
  input.mutable_slice()->set_lease_id(write.lease_id());
  input.mutable_slice()->set_byte_size(data.size());
  return {};
}

}  // namespace

Result<> LeaseLargeInputs(Connection& connection, v1::InferRequest& request) {
  uint64_t room = kMostInline;
  for (v1::Tensor& input : *request.mutable_inputs()) {
    if (input.data().size() <= room) {
      room -= input.data().size();
    } else {
      RETURN_IF_ERROR(MoveToLease(connection, request.session(), input));
    }
  }
  return {};
}

Result<> FetchOutput(Connection& connection, const std::string& session, v1::Tensor& output) {
  if (!output.has_slice()) {
    return {};
  }
  const v1::Slice whole = output.slice();
  std::string& data = *output.mutable_data();
  data.reserve(whole.byte_size());
  v1::ReadRequest read;
  read.set_session(session);
  read.mutable_slice()->set_lease_id(whole.lease_id());
  for (uint64_t offset = 0; offset < whole.byte_size(); offset += kChunkSize) {
    read.mutable_slice()->set_offset(whole.offset() + offset);
    read.mutable_slice()->set_byte_size(std::min(kChunkSize, whole.byte_size() - offset));
    auto chunk = connection.Read(read);
    RETURN_IF_ERROR(chunk);
    data += chunk->data();
  }
  return {};
}

}  // namespace tensorlease::daemon
