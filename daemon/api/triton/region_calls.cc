#include "api/triton/triton_api.h"
#include "broker/client_memory/client_regions.h"

namespace tensorlease::daemon {
namespace {

// Replaces what stands in quotes, if it starts with `start`.
void ReplaceQuoted(std::string& text, const std::string& start, const std::string& replacement) {
  const size_t open = text.find("'" + start);
  const size_t close = text.rfind('\'');
  if (open != std::string::npos && close > open) {
    text.replace(open + 1, close - open - 1, replacement);
  }
}

// Triton's text has the daemon's names for the file and the region, so put the caller's back.
tl::unexpected<GrpcStatus> RefuseAsTritonDid(std::string text, const saved::Alias& alias) {
  int code = grpc::INVALID_ARGUMENT;
  if (text.starts_with("Unable to open")) {
    code = grpc::INTERNAL;
    ReplaceQuoted(text, "//", alias.key());
  } else if (text.starts_with("Client shared memory is disabled")) {
    code = grpc::UNIMPLEMENTED;
  } else if (text.starts_with("This protocol is restricted")) {
    code = grpc::UNAVAILABLE;
  } else {
    ReplaceQuoted(text, "tensorlease.", alias.name());
  }
  return Refuse(code, "{}", text);
}

tl::unexpected<GrpcStatus> RefuseRegistration(const Error& error, const saved::Alias& alias) {
  switch (error.reason()) {
    case v1::REASON_SLICE_BUSY:
      return Refuse(grpc::ALREADY_EXISTS, "shared memory region '{}' already in manager",
                    alias.name());
    case v1::REASON_LEASE_UNKNOWN:
    case v1::REASON_LEASE_LOST:
      if (alias.key().find_first_not_of('/') == std::string::npos) {
        return Refuse(grpc::INVALID_ARGUMENT,
                      "cannot register shared memory region '{}' - invalid shm key '{}'",
                      alias.name(), alias.key());
      }
      return Refuse(grpc::INTERNAL, "Unable to open shared memory region: '{}'", alias.key());
    case v1::REASON_SLICE_OUT_OF_RANGE:
      return Refuse(
          grpc::INVALID_ARGUMENT, "failed to register shared memory region '{}': {}", alias.name(),
          error.needed_byte_size() == 0 ? "unable to process address spaceInvalid argument"
                                        : "invalid args");
    case v1::REASON_REGISTRATION_FAILED:
      return RefuseAsTritonDid(error.upstream_message(), alias);
    default:
      return Refuse(error);
  }
}

relay::RelayResponse Succeeded(std::string response) {
  relay::RelayResponse answer;
  answer.set_region(std::move(response));
  return answer;
}

// Reads a request to register. The others have only the name, in the same field.
std::optional<saved::Alias> ParseAlias(v1::MemoryKind kind, const std::string& bytes) {
  inference::SystemSharedMemoryRegisterRequest host;
  inference::CudaSharedMemoryRegisterRequest gpu;
  const bool on_gpu = kind == v1::MEMORY_KIND_CUDA;
  if (!(on_gpu ? gpu.ParseFromString(bytes) : host.ParseFromString(bytes))) {
    return std::nullopt;
  }
  saved::Alias alias;
  alias.set_kind(kind);
  alias.set_name(on_gpu ? gpu.name() : host.name());
  alias.set_key(on_gpu ? gpu.raw_handle() : host.key());
  alias.set_byte_size(on_gpu ? gpu.byte_size() : host.byte_size());
  alias.set_offset(host.offset());
  alias.set_device(gpu.device_id());
  return alias;
}

// An empty name asks for all regions of the kind.
relay::RelayResponse ListRegions(const Session& session, v1::MemoryKind kind,
                                 const std::string& wanted) {
  const bool on_gpu = kind == v1::MEMORY_KIND_CUDA;
  const saved::Alias* named = FindAlias(session, wanted);
  if (!wanted.empty() && named == nullptr) {
    return AsRelayed(Refuse(grpc::NOT_FOUND, "Unable to find {} shared memory region: '{}'",
                            on_gpu ? "cuda" : "system", wanted));
  }
  if (!wanted.empty() && named->kind() != kind) {
    return AsRelayed(
        Refuse(grpc::NOT_FOUND,
               "The region named '{}' is registered as {} shared memory, not {} shared memory",
               wanted, on_gpu ? "system" : "CUDA", on_gpu ? "CUDA" : "system"));
  }
  inference::SystemSharedMemoryStatusResponse host;
  inference::CudaSharedMemoryStatusResponse gpu;
  for (const auto& [name, alias] : session.aliases) {
    const bool is_wanted = alias.kind() == kind && (wanted.empty() || name == wanted) &&
                           FindAlias(session, name) != nullptr;
    if (is_wanted && on_gpu) {
      auto& region = (*gpu.mutable_regions())[name];
      region.set_name(name);
      region.set_device_id(alias.device());
      region.set_byte_size(alias.byte_size());
    } else if (is_wanted) {
      auto& region = (*host.mutable_regions())[name];
      region.set_name(name);
      region.set_key(alias.key());
      region.set_offset(alias.offset());
      region.set_byte_size(alias.byte_size());
    }
  }
  return Succeeded(on_gpu ? gpu.SerializeAsString() : host.SerializeAsString());
}

}  // namespace

bool ServeRegionCall(Broker& broker, const Session& session, const Caller& caller,
                     std::string_view method, const std::string& request,
                     const std::function<void(relay::RelayResponse)>& done) {
  const bool on_gpu = method.starts_with("Cuda");
  const std::string_view start = on_gpu ? "CudaSharedMemory" : "SystemSharedMemory";
  const std::string_view verb = method.starts_with(start) ? method.substr(start.size()) : "";
  if (verb != "Register" && verb != "Unregister" && verb != "Status") {
    return false;
  }
  const v1::MemoryKind kind = on_gpu ? v1::MEMORY_KIND_CUDA : v1::MEMORY_KIND_HOST;
  const std::optional<saved::Alias> alias = ParseAlias(kind, request);
  if (!alias) {
    done(AsRelayed(RefuseUnparsable()));
    return true;
  }
  const auto answer = [done, alias](const Result<>& result) {
    done(result ? Succeeded("") : AsRelayed(RefuseRegistration(result.error(), *alias)));
  };
  const std::string& name = alias->name();
  if (verb == "Register") {
    broker.Borrow(caller, session.token, *alias, answer);
  } else if (verb == "Unregister") {
    broker.Return(caller, session.token, kind, name.empty() ? std::nullopt : std::optional(name),
                  answer);
  } else {
    done(ListRegions(session, kind, name));
  }
  return true;
}

}  // namespace tensorlease::daemon
