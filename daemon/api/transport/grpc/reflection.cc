#include <google/protobuf/descriptor.pb.h>

#include <algorithm>
#include <array>

#include "api/transport/grpc/server.h"
#include "grpc/health/v1/health.pb.h"
#include "grpc/reflection/v1/reflection.pb.h"

namespace tensorlease::daemon {
namespace {

using google::protobuf::FileDescriptor;
using grpc::reflection::v1::ServerReflectionRequest;
using grpc::reflection::v1::ServerReflectionResponse;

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

}  // namespace

void ServeReflection(const GrpcCallPtr& call) {
  call->Receive([call](const std::optional<std::string>& request) {
    ServerReflectionRequest question;
    if (!request) {
      call->EndStream();
    } else if (!question.ParseFromString(*request)) {
      call->FinishWith({grpc::INVALID_ARGUMENT, "the request is not a ServerReflectionRequest"});
    } else {
      call->Send(Reflect(question), [waiting = std::weak_ptr(call)] {
        if (const GrpcCallPtr open = waiting.lock()) {
          ServeReflection(open);
        }
      });
    }
  });
}

}  // namespace tensorlease::daemon
