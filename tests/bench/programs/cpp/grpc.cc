#include <grpcpp/create_channel.h>
#include <grpcpp/impl/client_unary_call.h>

#include <memory>
#include <optional>
#include <stdexcept>

#include "by_hand.h"
#include "contender.h"
#include "inference/inference.pb.h"
#include "tensorlease/v1/tensorlease.grpc.pb.h"

namespace bench {
namespace {

namespace v1 = tensorlease::v1;

std::shared_ptr<grpc::Channel> Connect(const std::string& target) {
  // Each of these costs every call something.
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  return grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(), arguments);
}

void Check(const grpc::Status& status) {
  if (!status.ok()) {
    throw std::runtime_error(status.error_message());
  }
}

class DirectCaller {
 public:
  DirectCaller(const Addresses& addresses, size_t size)
      : region_(addresses.triton_http, size),
        channel_(Connect(addresses.triton_grpc)),
        method_("/inference.GRPCInferenceService/ModelInfer", grpc::internal::RpcMethod::NORMAL_RPC,
                channel_) {
    request_.set_model_name("probe");
    auto& input = *request_.add_inputs();
    input.set_name("DATA");
    input.set_datatype("UINT8");
    input.add_shape(static_cast<int64_t>(size));
    Place(*input.mutable_parameters(), 0, size);
    auto& output = *request_.add_outputs();
    output.set_name("SUM");
    Place(*output.mutable_parameters(), region_.answer_offset, sizeof(int64_t));
  }

  int64_t Infer(uint8_t value) {
    region_.mapping.Fill(value);
    grpc::ClientContext context;
    // This is all that a generated stub does.
    Check(grpc::internal::BlockingUnaryCall(channel_.get(), method_, &context, request_, &reply_));
    return region_.mapping.Answer();
  }

 private:
  void Place(auto& parameters, size_t offset, size_t size) const {
    parameters["shared_memory_region"].set_string_param(region_.name);
    parameters["shared_memory_byte_size"].set_int64_param(static_cast<int64_t>(size));
    if (offset != 0) {
      parameters["shared_memory_offset"].set_int64_param(static_cast<int64_t>(offset));
    }
  }

  KeptRegion region_;
  std::shared_ptr<grpc::Channel> channel_;
  grpc::internal::RpcMethod method_;
  inference::ModelInferRequest request_;
  inference::ModelInferResponse reply_;
};

class StubCaller {
 public:
  StubCaller(const Addresses& addresses, size_t size)
      : stub_(Connect("unix:" + addresses.socket)),
        events_(stub_.OpenSession(&session_, v1::OpenSessionRequest())) {
    v1::OpenSessionResponse first;
    if (!events_->Read(&first)) {
      Check(events_->Finish());
    }
    request_.set_session(first.opened().session());
    request_.set_model("probe");

    const v1::LeaseResponse leased = Lease(size);
    v1::Tensor& input = *request_.add_inputs();
    input.set_name("DATA");
    input.add_shape(static_cast<int64_t>(size));
    *input.mutable_slice() = leased.layout().inputs(0).slice();
    v1::RequestedOutput& output = *request_.add_outputs();
    output.set_name("SUM");
    *output.mutable_slice() = leased.layout().outputs(0).slice();
    mapping_.emplace(leased.leases(0).path(), size, output.slice().offset());
  }

  int64_t Infer(uint8_t value) {
    mapping_->Fill(value);
    grpc::ClientContext context;
    Check(stub_.Infer(&context, request_, &reply_));
    return mapping_->Answer();
  }

 private:
  v1::LeaseResponse Lease(size_t size) {
    v1::LeaseRequest request;
    request.set_session(request_.session());
    request.mutable_layout()->set_model("probe");
    v1::TensorBound& bound = *request.mutable_layout()->add_tensors();
    bound.set_name("DATA");
    bound.add_shape(static_cast<int64_t>(size));
    grpc::ClientContext context;
    v1::LeaseResponse leased;
    Check(stub_.Lease(&context, request, &leased));
    return leased;
  }

  v1::TensorLeaseService::Stub stub_;
  grpc::ClientContext session_;
  std::unique_ptr<grpc::ClientReader<v1::OpenSessionResponse>> events_;
  std::optional<Mapping> mapping_;
  v1::InferRequest request_;
  v1::InferResponse reply_;
};

}  // namespace

Request DirectGrpc(const Addresses& addresses, size_t size) {
  return std::bind_front(&DirectCaller::Infer, std::make_shared<DirectCaller>(addresses, size));
}

Request GeneratedStubs(const Addresses& addresses, size_t size) {
  return std::bind_front(&StubCaller::Infer, std::make_shared<StubCaller>(addresses, size));
}

}  // namespace bench
