// Hands each gRPC call to the service that its path names.
#include <google/protobuf/descriptor.pb.h>

#include <algorithm>
#include <array>
#include <functional>

#include "api/transport/grpc/connection.h"
#include "api/triton/triton_api.h"
#include "grpc/health/v1/health.pb.h"
#include "grpc/reflection/v1/reflection.pb.h"

namespace tensorlease::daemon {
namespace {

using google::protobuf::FileDescriptor;
using grpc::reflection::v1::ServerReflectionRequest;
using grpc::reflection::v1::ServerReflectionResponse;

void RunOwnMethod(const Router& router, std::string_view method, const CallPtr& call,
                  std::optional<std::string> request) {
  if (!request) {
    router.TurnAway(*call, method,
                    MakeError(v1::REASON_INVALID_REQUEST, "the call has no request"));
    return;
  }
  const size_t size = request->size();
  if (!router.Admit(*call, method, size)) {
    return;
  }
  auto parse = [&router, method, bytes = std::move(*request)]() mutable {
    // The bytes are freed on the worker too.
    return router.Parse(method, std::exchange(bytes, {}));
  };
  router.Context().loop.OffloadIfLarge(size, std::move(parse),
                                       [&router, method, call](Result<Router::Request> parsed) {
                                         if (!call->IsOver()) {
                                           router.Run(call, method, std::move(parsed));
                                         }
                                       });
}

// gRPC's health service says whether the daemon serves. Ready says whether Triton does.
void AnswerHealth(const GrpcCallPtr& call, bool watching,
                  const std::optional<std::string>& request) {
  using Response = grpc::health::v1::HealthCheckResponse;
  grpc::health::v1::HealthCheckRequest question;
  if (!question.ParseFromString(request.value_or(""))) {
    call->FinishWith({grpc::INVALID_ARGUMENT, "the request is not a HealthCheckRequest"});
    return;
  }
  const std::string& ours = v1::Error::descriptor()->file()->service(0)->full_name();
  const bool is_known = question.service().empty() || question.service() == ours;
  Response answer;
  answer.set_status(is_known ? Response::SERVING : Response::SERVICE_UNKNOWN);
  if (watching) {
    // The answer holds until the daemon stops, and that ends the call.
    call->Send(answer, [] {});
  } else if (is_known) {
    call->Respond(answer);
  } else {
    call->FinishWith({grpc::NOT_FOUND, fmt::format("ask about {}, or name no service", ours)});
  }
}

// Each file declares one service and has no imports. Triton's API is left out, because our
// declaration of it is incomplete.
std::array<const FileDescriptor*, 3> DescribedFiles() {
  return {v1::Error::descriptor()->file(),
          grpc::health::v1::HealthCheckRequest::descriptor()->file(),
          ServerReflectionRequest::descriptor()->file()};
}

// Null unless the question is about one of those files.
const FileDescriptor* SubjectOf(const ServerReflectionRequest& question) {
  const auto& pool = *google::protobuf::DescriptorPool::generated_pool();
  const FileDescriptor* file = nullptr;
  if (question.has_file_by_filename()) {
    file = pool.FindFileByName(question.file_by_filename());
  } else if (question.has_file_containing_symbol()) {
    file = pool.FindFileContainingSymbol(question.file_containing_symbol());
  } else if (question.has_all_extension_numbers_of_type()) {
    file = pool.FindFileContainingSymbol(question.all_extension_numbers_of_type());
  }
  return std::ranges::count(DescribedFiles(), file) > 0 ? file : nullptr;
}

ServerReflectionResponse Reflect(const ServerReflectionRequest& question) {
  ServerReflectionResponse answer;
  answer.set_valid_host(question.host());
  *answer.mutable_original_request() = question;
  const FileDescriptor* subject = SubjectOf(question);
  if (question.has_list_services()) {
    for (const FileDescriptor* file : DescribedFiles()) {
      answer.mutable_list_services_response()->add_service()->set_name(
          file->service(0)->full_name());
    }
  } else if (subject == nullptr) {
    answer.mutable_error_response()->set_error_code(grpc::NOT_FOUND);
    answer.mutable_error_response()->set_error_message("there is no such file or symbol");
  } else if (question.has_all_extension_numbers_of_type()) {
    answer.mutable_all_extension_numbers_response()->set_base_type_name(
        question.all_extension_numbers_of_type());
  } else {
    google::protobuf::FileDescriptorProto file;
    subject->CopyTo(&file);
    subject->CopyJsonNameTo(&file);
    answer.mutable_file_descriptor_response()->add_file_descriptor_proto(file.SerializeAsString());
  }
  return answer;
}

// With gRPC's reflection service, tools such as grpcurl work without a .proto.
void ServeReflection(const GrpcCallPtr& call) {
  call->Receive([call](const std::optional<std::string>& request) {
    ServerReflectionRequest question;
    if (!request) {
      call->EndStream();
    } else if (!question.ParseFromString(*request)) {
      call->FinishWith({grpc::INVALID_ARGUMENT, "the request is not a ServerReflectionRequest"});
    } else {
      const auto serve_next = [](GrpcCall& open) { ServeReflection(open.Self()); };
      call->Send(Reflect(question), IfAlive(std::weak_ptr(call), serve_next));
    }
  });
}

void ServeByPath(const Router& router, const GrpcCallPtr& call) {
  const std::string_view path = call->Path();
  const std::string_view method = path.substr(path.rfind('/') + 1);
  const std::string_view service = path.substr(0, path.size() - method.size());
  router.CountIfAbandoned(*call, method);
  if (service == "/tensorlease.v1.TensorLeaseService/") {
    call->SetLimits({.held_bytes = kMaxConnectionBytes});
    call->Receive(std::bind_front(RunOwnMethod, std::cref(router), method, call));
  } else if (service == "/inference.GRPCInferenceService/") {
    ServeTritonApi(router.Context(), std::string(method), call);
  } else if (service == "/grpc.health.v1.Health/" && (method == "Check" || method == "Watch")) {
    call->Receive(std::bind_front(AnswerHealth, call, method == "Watch"));
  } else if (path == "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" ||
             path == "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo") {
    ServeReflection(call);
  } else {
    call->TurnAway(UnknownMethod(path));
  }
}

}  // namespace

std::shared_ptr<PeerConnection> ServeGrpc(const Router& router, Fd socket, const Caller& caller) {
  return std::make_shared<GrpcConnection>(router.Context().loop, std::move(socket), caller,
                                          std::bind_front(ServeByPath, std::cref(router)));
}

}  // namespace tensorlease::daemon
