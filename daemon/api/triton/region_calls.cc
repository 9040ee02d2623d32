#include "api/triton/triton_api.h"
#include "broker/client_memory/client_regions.h"

namespace tensorlease::daemon {
namespace {

saved::Alias ToAlias(const inference::SystemSharedMemoryRegisterRequest& request) {
  saved::Alias alias;
  alias.set_kind(v1::MEMORY_KIND_HOST);
  alias.set_key(request.key());
  alias.set_offset(request.offset());
  return alias;
}

saved::Alias ToAlias(const inference::CudaSharedMemoryRegisterRequest& request) {
  saved::Alias alias;
  alias.set_kind(v1::MEMORY_KIND_CUDA);
  alias.set_key(request.raw_handle());
  alias.set_device(request.device_id());
  return alias;
}

void Describe(const saved::Alias& alias,
              inference::SystemSharedMemoryStatusResponse::RegionStatus& region) {
  region.set_key(alias.key());
  region.set_offset(alias.offset());
}

void Describe(const saved::Alias& alias,
              inference::CudaSharedMemoryStatusResponse::RegionStatus& region) {
  region.set_device_id(alias.device());
}

InTritonsTerms<> CheckIsRegistered(const Session& session, const std::string& name,
                                   v1::MemoryKind kind) {
  const bool on_gpu = kind == v1::MEMORY_KIND_CUDA;
  const saved::Alias* alias = FindAlias(session, name);
  if (alias == nullptr) {
    return Refuse(grpc::NOT_FOUND, fmt::format("Unable to find {} shared memory region: '{}'",
                                               on_gpu ? "cuda" : "system", name));
  }
  if (alias->kind() != kind) {
    return Refuse(
        grpc::NOT_FOUND,
        fmt::format("The region named '{}' is registered as {} shared memory, not {} shared memory",
                    name, on_gpu ? "system" : "CUDA", on_gpu ? "CUDA" : "system"));
  }
  return {};
}

struct RegionCall {
  bool ParseOrFail(Message& request) const {
    const bool parsed = request.ParseFromString(bytes);
    if (!parsed) {
      answer(tl::unexpected(UnparsableRequest()));
    }
    return parsed;
  }

  template <typename Request>
  void Register() const {
    Request request;
    if (!ParseOrFail(request)) {
      return;
    }
    saved::Alias alias = ToAlias(request);
    alias.set_name(request.name());
    alias.set_byte_size(request.byte_size());
    broker.Borrow(caller, session.token, alias, AnswerAbout(alias));
  }

  Done<> AnswerAbout(const saved::Alias& alias) const {
    return [answer = answer, alias](const Result<>& done) {
      if (done) {
        answer(inference::Empty());
      } else {
        answer(tl::unexpected(RegistrationStatus(done.error(), alias)));
      }
    };
  }

  void Unregister(v1::MemoryKind kind) const {
    inference::RegionName request;
    if (ParseOrFail(request)) {
      const auto name = request.name().empty() ? std::nullopt : std::optional(request.name());
      broker.Return(caller, session.token, kind, name, AnswerAbout({}));
    }
  }

  template <typename Response>
  void Status(v1::MemoryKind kind) const {
    inference::RegionName request;
    if (!ParseOrFail(request)) {
      return;
    }
    const bool all = request.name().empty();
    if (const auto found = CheckIsRegistered(session, request.name(), kind); !all && !found) {
      answer(tl::unexpected(found.error()));
      return;
    }
    Response response;
    for (const auto& [name, alias] : session.aliases) {
      if ((all || name == request.name()) && CheckIsRegistered(session, name, kind)) {
        auto& region = (*response.mutable_regions())[name];
        region.set_name(name);
        region.set_byte_size(alias.byte_size());
        Describe(alias, region);
      }
    }
    inference::Empty any;
    any.ParseFromString(response.SerializeAsString());
    answer(std::move(any));
  }

  Broker& broker;
  const Session& session;
  const Caller& caller;
  const std::string& bytes;
  const RegionAnswer& answer;
};

}  // namespace

bool ServeRegionCall(Broker& broker, const Session& session, const std::string& method,
                     const Caller& caller, const std::string& request, const RegionAnswer& answer) {
  const RegionCall serve = {
      .broker = broker, .session = session, .caller = caller, .bytes = request, .answer = answer};
  if (method == "SystemSharedMemoryRegister") {
    serve.Register<inference::SystemSharedMemoryRegisterRequest>();
  } else if (method == "CudaSharedMemoryRegister") {
    serve.Register<inference::CudaSharedMemoryRegisterRequest>();
  } else if (method == "SystemSharedMemoryUnregister") {
    serve.Unregister(v1::MEMORY_KIND_HOST);
  } else if (method == "CudaSharedMemoryUnregister") {
    serve.Unregister(v1::MEMORY_KIND_CUDA);
  } else if (method == "SystemSharedMemoryStatus") {
    serve.Status<inference::SystemSharedMemoryStatusResponse>(v1::MEMORY_KIND_HOST);
  } else if (method == "CudaSharedMemoryStatus") {
    serve.Status<inference::CudaSharedMemoryStatusResponse>(v1::MEMORY_KIND_CUDA);
  } else {
    return false;
  }
  return true;
}

}  // namespace tensorlease::daemon
