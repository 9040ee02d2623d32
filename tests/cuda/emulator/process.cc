#include "process.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <mutex>
#include <random>

namespace cuda_emulator {
namespace {

constexpr char kDirt = '\xdb';
constexpr size_t kSharedBlockSize = size_t{2} << 20;

uint64_t NewAllocationNumber() {
  std::random_device random;
  return std::uniform_int_distribution<uint64_t>(1, uint64_t{1} << 60)(random);
}

Context& Healthy(Context& context) {
  if (context.sticky_error != CUDA_SUCCESS) {
    throw Refusal{context.sticky_error};
  }
  return context;
}

[[noreturn]] void Invalidate(Capture& capture) {
  capture.invalidated = true;
  throw Refusal{CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "not allowed while a stream is captured"};
}

}  // namespace

void CheckDevice(const Context& context, const Mapping& mapping) {
  if (&context != mapping.context) {
    throw Refusal{CUDA_ERROR_INVALID_DEVICE,
                  "wrong device: memory of GPU " + std::to_string(mapping.context->device) +
                      " in a context of GPU " + std::to_string(context.device)};
  }
}

CUresult Process::Call(std::string_view function, const std::function<void(Process&)>& body) {
  // Never destroyed, since other threads may still call while the process exits.
  static auto* const process = new Process;
  static auto* const mutex = new std::mutex;

  function = function.substr(0, function.rfind("_v2"));
  const std::optional<Fault> fault = process->machine_.InjectedFault(function);
  const std::scoped_lock lock(*mutex);
  CUresult status = CUDA_SUCCESS;
  try {
    process->Run(function, fault, body);
  } catch (const Refusal& refusal) {
    status = refusal.status;
    if (!refusal.violation.empty()) {
      process->machine_.RecordViolation(function, refusal.violation);
    }
  }
  const int device = Stack().empty() ? kNoDevice : Stack().back()->device;
  process->machine_.RecordCall(function, device, status);
  return status;
}

void Process::Run(std::string_view function, const std::optional<Fault>& fault,
                  const std::function<void(Process&)>& body) {
  if (initialized_by_ == 0 && function != "cuInit") {
    throw Refusal{CUDA_ERROR_NOT_INITIALIZED, "called before cuInit"};
  }
  if (initialized_by_ != 0 && initialized_by_ != getpid()) {
    throw Refusal{CUDA_ERROR_NOT_INITIALIZED};
  }
  if (fault) {
    if (fault->sticky) {
      Current().sticky_error = fault->status;
    }
    throw Refusal{fault->status};
  }
  body(*this);
}

void Process::Initialize() {
  if (initialized_by_ != 0) {
    return;
  }
  for (const int device : VisibleDevices()) {
    contexts_.at(device_count_) = {.device = device, .ordinal = device_count_};
    ++device_count_;
  }
  if (device_count_ == 0) {
    throw Refusal{CUDA_ERROR_NO_DEVICE};
  }
  initialized_by_ = getpid();
}

int Process::DeviceCount() const {
  return device_count_;
}

Context& Process::ContextOf(CUdevice ordinal) {
  if (ordinal < 0 || ordinal >= device_count_) {
    throw Refusal{CUDA_ERROR_INVALID_DEVICE};
  }
  return contexts_.at(ordinal);
}

void Process::Retain(Context& context) {
  // A process that cannot reach MPS's pipes runs without it (nvidia-cuda-mps-control(1)), and an
  // exclusive GPU admits no one beside the server.
  if (machine_.IsOn(Switch::kMps) && !SeesMpsPipes()) {
    throw Refusal{CUDA_ERROR_DEVICE_UNAVAILABLE};
  }
  if (context.retained++ == 0) {
    machine_.RecordCall("context", context.device, CUDA_SUCCESS);
  }
}

void Process::Release(Context& context) {
  if (context.retained == 0) {
    throw Refusal{CUDA_ERROR_INVALID_CONTEXT, "the context was released more often than retained"};
  }
  const auto in_context = [&](const auto& entry) { return entry.second.context == &context; };
  if (context.retained == 1 && context.sticky_error == CUDA_SUCCESS &&
      std::ranges::any_of(mappings_, in_context)) {
    throw Refusal{CUDA_ERROR_INVALID_CONTEXT, "the context was destroyed with memory in it"};
  }
  if (--context.retained == 0) {
    std::erase_if(streams_, in_context);
  }
}

std::vector<Context*>& Process::Stack() {
  // Never destroyed, since a thread may call from its own destructors.
  thread_local auto* const stack = new std::vector<Context*>;
  return *stack;
}

Context& Process::Live(CUcontext handle) {
  for (Context& context : contexts_) {
    if (reinterpret_cast<CUcontext>(&context) == handle && context.retained > 0) {
      return context;
    }
  }
  throw Refusal{CUDA_ERROR_INVALID_CONTEXT, "the context is unknown, or was released"};
}

Context& Process::Current() {
  if (Stack().empty()) {
    throw Refusal{CUDA_ERROR_INVALID_CONTEXT, "no context is current"};
  }
  return Healthy(Live(reinterpret_cast<CUcontext>(Stack().back())));
}

CUstream Process::CreateStream(unsigned flags) {
  const bool blocks = (flags & CU_STREAM_NON_BLOCKING) == 0;
  const Stream stream{.id = next_stream_++,
                      .kind = blocks ? Stream::Kind::kBlocking : Stream::Kind::kNonBlocking};
  auto* const handle = std::bit_cast<CUstream>(stream.id);
  streams_[handle] = {.context = &Current(), .stream = stream};
  return handle;
}

void Process::DestroyStream(CUstream handle) {
  if (streams_.erase(handle) == 0) {
    throw Refusal{CUDA_ERROR_INVALID_HANDLE, "no such stream"};
  }
}

BoundStream Process::Resolve(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY) {
    return {.context = &Current(), .stream = {}};
  }
  if (handle == CU_STREAM_PER_THREAD) {
    return {.context = &Current(),
            .stream = {.id = static_cast<uint64_t>(gettid()), .kind = Stream::Kind::kBlocking}};
  }
  const auto found = streams_.find(handle);
  if (found == streams_.end()) {
    throw Refusal{CUDA_ERROR_INVALID_HANDLE, "no such stream"};
  }
  Healthy(*found->second.context);
  return found->second;
}

CUstreamCaptureMode& Process::CaptureMode() {
  thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  return mode;
}

// The rules are those of cuThreadExchangeStreamCaptureMode in cuda.h. It does not list the calls
// that they cover, so here they cover all that may wait.
void Process::CheckNoCapture() {
  for (Context& context : contexts_) {
    if (!context.capture || CaptureMode() == CU_STREAM_CAPTURE_MODE_RELAXED) {
      continue;
    }
    Capture& capture = *context.capture;
    const bool both_global = capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                             CaptureMode() == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (capture.thread == gettid() ? capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED : both_global) {
      Invalidate(capture);
    }
  }
}

// This is invalid in any mode, and on any thread, while a stream of the context is being captured
// (CUDA Programming Guide, "Prohibited and Unhandled Operations").
void Process::SynchronizeContext() {
  Context& context = Current();
  if (context.capture) {
    Invalidate(*context.capture);
  }
  context.work.FinishAll();
}

size_t Process::FreeBytes() {
  return machine_.FreeBytes(Current().device);
}

CUdeviceptr Process::Allocate(size_t size) {
  CheckNoCapture();
  if (size > FreeBytes()) {
    throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  }
  if (size == 0) {
    throw Refusal{CUDA_ERROR_INVALID_VALUE, "an allocation of no bytes"};
  }
  const AllocationId id{.number = NewAllocationNumber(), .device = Current().device};
  const Mapping& mapping = Map(id, Role::kExporter, size);
  std::ranges::fill(mapping.bytes, kDirt);
  return mapping.base;
}

void Process::Free(CUdeviceptr base) {
  const Mapping& mapping = Whole(base, Role::kExporter);
  if (const auto importer = machine_.Holder(mapping.id, Role::kImporter)) {
    throw Refusal{CUDA_ERROR_INVALID_VALUE,
                  "freed under an importer, process " + std::to_string(*importer)};
  }
  for (Context& context : contexts_) {
    if (context.work.Touches(mapping.id.number)) {
      context.work.FinishAll();
    }
  }
  std::filesystem::remove(machine_.FileOf(mapping.id));
  Unmap(mapping);
}

AllocationId Process::Export(CUdeviceptr base) {
  const Mapping& mapping = Whole(base, Role::kExporter);
  if (mapping.bytes.size() % kSharedBlockSize != 0) {
    throw Refusal{CUDA_ERROR_INVALID_VALUE,
                  "not whole 2 MiB: the importer would get the neighbours' bytes too"};
  }
  return mapping.id;
}

void Process::CheckMayOpen(AllocationId id, uid_t owner) {
  if (machine_.Holds(id, Role::kExporter)) {
    throw Refusal{CUDA_ERROR_INVALID_CONTEXT, "a handle was opened by its own exporter"};
  }
  // NVIDIA's open kernel modules share a memory object only between equal effective uids, with no
  // exception for root (rmapi/sharing.c and client_resource.c). The error's number is a guess.
  if (owner != geteuid() && !machine_.IsOn(Switch::kIpcBetweenUsers)) {
    throw Refusal{CUDA_ERROR_INVALID_VALUE};
  }
  // Opening another GPU's memory turns peer access on, even to a GPU that the process cannot see
  // (cuIpcOpenMemHandle in cuda.h). So the call succeeds, and only the record shows the mistake.
  if (id.device != Current().device) {
    if (machine_.IsOn(Switch::kNoPeerAccess)) {
      throw Refusal{CUDA_ERROR_PEER_ACCESS_UNSUPPORTED};
    }
    machine_.RecordViolation("cuIpcOpenMemHandle", "wrong device: opened by peer access");
  }
}

CUdeviceptr Process::Open(AllocationId id) {
  CheckNoCapture();
  struct stat file = {};
  if (!machine_.Holder(id, Role::kExporter) || stat(machine_.FileOf(id).c_str(), &file) != 0) {
    throw Refusal{CUDA_ERROR_INVALID_HANDLE};
  }
  CheckMayOpen(id, file.st_uid);
  for (auto& [base, mapping] : mappings_) {
    if (mapping.id == id) {
      ++mapping.opened;
      return base;
    }
  }
  return Map(id, Role::kImporter, file.st_size).base;
}

void Process::Close(CUdeviceptr base) {
  Mapping& mapping = Whole(base, Role::kImporter);
  const auto touches = [&](const Context& each) { return each.work.Touches(mapping.id.number); };
  if (mapping.opened == 1 && std::ranges::any_of(contexts_, touches)) {
    throw Refusal{CUDA_ERROR_INVALID_VALUE, "closed while work on it is still queued"};
  }
  if (--mapping.opened == 0) {
    Unmap(mapping);
  }
}

Mapping* Process::Find(CUdeviceptr address) {
  const auto after = mappings_.upper_bound(address);
  if (after == mappings_.begin()) {
    return nullptr;
  }
  Mapping& mapping = std::prev(after)->second;
  return address - mapping.base < mapping.bytes.size() ? &mapping : nullptr;
}

Mapping& Process::Holding(CUdeviceptr address, size_t size) {
  Mapping* mapping = Find(address);
  if (mapping == nullptr || size > mapping->bytes.size() - (address - mapping->base)) {
    throw Refusal{CUDA_ERROR_INVALID_VALUE, "the range is not within one allocation"};
  }
  return *mapping;
}

Mapping& Process::Whole(CUdeviceptr base, Role role) {
  CheckNoCapture();
  const Context& context = Current();
  Mapping* mapping = Find(base);
  if (mapping == nullptr || mapping->base != base || mapping->role != role) {
    throw Refusal{CUDA_ERROR_INVALID_VALUE,
                  role == Role::kExporter ? "not the start of memory that this process allocated"
                                          : "not the start of memory that this process opened"};
  }
  CheckDevice(context, *mapping);
  return *mapping;
}

Mapping& Process::Map(AllocationId id, Role role, size_t size) {
  machine_.Hold(id, role);
  const int file = open(machine_.FileOf(id).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  Require(file >= 0, "open device memory");
  if (role == Role::kExporter) {
    Require(fchmod(file, 0666) == 0 && ftruncate(file, static_cast<off_t>(size)) == 0,
            "make device memory");
  }
  void* bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  void* address = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Require(bytes != MAP_FAILED && address != MAP_FAILED, "map device memory");
  close(file);
  const auto base = std::bit_cast<CUdeviceptr>(address);
  return mappings_[base] = {.id = id,
                            .role = role,
                            .context = &Current(),
                            .base = base,
                            .bytes = {static_cast<char*>(bytes), size}};
}

void Process::Unmap(Mapping mapping) {
  munmap(mapping.bytes.data(), mapping.bytes.size());
  munmap(std::bit_cast<void*>(mapping.base), mapping.bytes.size());
  machine_.LetGo(mapping.id, mapping.role);
  mappings_.erase(mapping.base);
}

}  // namespace cuda_emulator
