// Inference in shared memory with nothing but the generated gRPC stubs and mmap.
// `simple` takes two INT32 [1, 16] and gives their sum and difference.
#include <fcntl.h>
#include <grpcpp/create_channel.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <span>
#include <stdexcept>
#include <system_error>

#include "tensorlease/v1/tensorlease.grpc.pb.h"

namespace {

namespace v1 = tensorlease::v1;
using Stub = v1::TensorLeaseService::Stub;

template <typename Request, typename Response>
Response Call(Stub& stub,
              grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
              const Request& request) {
  grpc::ClientContext context;
  Response response;
  if (const grpc::Status status = (stub.*method)(&context, request, &response); !status.ok()) {
    throw std::runtime_error(status.error_message());
  }
  return response;
}

std::span<int32_t> Map(const v1::LeaseInfo& lease) {
  const int file = open(lease.path().c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) {
    throw std::system_error(errno, std::generic_category(), lease.path());
  }
  void* address = mmap(nullptr, lease.byte_size(), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (address == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), lease.path());
  }
  close(file);
  return {static_cast<int32_t*>(address), lease.byte_size() / sizeof(int32_t)};
}

std::span<int32_t> Values(std::span<int32_t> memory, const v1::Slice& slice) {
  return memory.subspan(slice.offset() / sizeof(int32_t), slice.byte_size() / sizeof(int32_t));
}

void AddAndSubtract(Stub& stub, const std::string& session) {
  v1::LeaseRequest lease_request;
  lease_request.set_session(session);
  lease_request.mutable_layout()->set_model("simple");
  const v1::LeaseResponse leased = Call(stub, &Stub::Lease, lease_request);
  const std::span<int32_t> memory = Map(leased.leases(0));

  v1::InferRequest request;
  request.set_session(session);
  request.set_model("simple");
  for (const v1::LayoutTensor& planned : leased.layout().inputs()) {
    std::ranges::fill(Values(memory, planned.slice()), planned.name() == "INPUT0" ? 5 : 3);
    v1::Tensor& input = *request.add_inputs();
    input.set_name(planned.name());
    *input.mutable_shape() = planned.shape();
    *input.mutable_slice() = planned.slice();
  }
  for (const v1::LayoutTensor& planned : leased.layout().outputs()) {
    v1::RequestedOutput& output = *request.add_outputs();
    output.set_name(planned.name());
    *output.mutable_slice() = planned.slice();
  }
  const v1::InferResponse response = Call(stub, &Stub::Infer, request);
  for (const v1::Tensor& output : response.outputs()) {
    std::cout << output.name() << " = " << Values(memory, output.slice())[0] << '\n';
  }
}

}  // namespace

int main() try {
  const char* socket = std::getenv("TENSORLEASE_SOCKET");
  const std::string path = socket != nullptr ? socket : "/run/tensorlease/tensorlease.sock";
  Stub stub(grpc::CreateChannel("unix:" + path, grpc::InsecureChannelCredentials()));

  // The session, and with it the lease, lasts until this stream or this process ends.
  grpc::ClientContext context;
  const auto events = stub.OpenSession(&context, v1::OpenSessionRequest());
  v1::OpenSessionResponse first;
  if (!events->Read(&first)) {
    throw std::runtime_error(events->Finish().error_message());
  }
  AddAndSubtract(stub, first.opened().session());
} catch (const std::runtime_error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
