// A Triton backend that runs add_one.cu: OUTPUT0 is INPUT0 plus one. Like a real GPU backend, it
// uses GPU buffers in place and copies the others. The request's parameter `launches` repeats the
// kernel, to keep it running. There is one instance, so its state is global.
//
// It finds the driver at run time, so one build serves the emulated driver and any real one.

#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "triton_backend.h"

enum { kThreadsInBlock = 256 };

typedef struct {
  CUdeviceptr address;
  uint64_t size;
} Scratch;

static void* driver;
static CUcontext context;
static CUfunction kernel;
static int32_t ordinal;
static Scratch input_scratch;
static Scratch output_scratch;

static Error* Checked(const char* function, CUresult status) {
  if (status == CUDA_SUCCESS) {
    return NULL;
  }
  char message[128];
  (void)snprintf(message, sizeof message, "%s failed with CUDA error %d", function, (int)status);
  return TRITONSERVER_ErrorNew(kErrorUnsupported, message);
}

// The argument is expanded first, so this looks up the versioned name that cuda.h gives it.
#define NAME_OF(function) #function
#define CUDA(function, ...)      \
  TRY(Checked(NAME_OF(function), \
              ((__typeof__(&(function)))dlsym(driver, NAME_OF(function)))(__VA_ARGS__)))

static Error* Reserve(Scratch* scratch, uint64_t size) {
  if (scratch->size < size) {
    if (scratch->size > 0) {
      scratch->size = 0;
      CUDA(cuMemFree, scratch->address);
    }
    CUDA(cuMemAlloc, &scratch->address, size);
    scratch->size = size;
  }
  return NULL;
}

// Gives the input's address on the GPU. Inline bytes may come in several buffers.
static Error* PlaceInput(Input* input, uint64_t size, uint32_t buffers, CUdeviceptr* address) {
  uint64_t done = 0;
  for (uint32_t i = 0; i < buffers; ++i) {
    const void* buffer = NULL;
    uint64_t length = 0;
    int memory = kMemoryGpu;
    int64_t device = ordinal;
    TRY(TRITONBACKEND_InputBuffer(input, i, &buffer, &length, &memory, &device));
    if (memory == kMemoryGpu) {
      *address = (CUdeviceptr)buffer;
      return NULL;
    }
    TRY(Reserve(&input_scratch, size));
    CUDA(cuMemcpyHtoD, input_scratch.address + done, buffer, length);
    done += length;
  }
  *address = input_scratch.address;
  return NULL;
}

// Like Triton's TensorRT backend, this takes a shape tensor from host memory and nowhere else.
static Error* CheckShapeTensor(Request* request) {
  Input* input = NULL;
  Error* absent = TRITONBACKEND_RequestInput(request, "SHAPE", &input);
  if (absent) {
    TRITONSERVER_ErrorDelete(absent);
    return NULL;
  }
  const void* buffer = NULL;
  uint64_t size = 0;
  int memory = kMemoryCpu;
  int64_t device = 0;
  TRY(TRITONBACKEND_InputBuffer(input, 0, &buffer, &size, &memory, &device));
  return memory == kMemoryGpu
             ? TRITONSERVER_ErrorNew(kErrorUnsupported, "a shape tensor must be in CPU memory")
             : NULL;
}

static Error* CountLaunches(Request* request, int64_t* launches) {
  uint32_t count = 0;
  TRY(TRITONBACKEND_RequestParameterCount(request, &count));
  for (uint32_t i = 0; i < count; ++i) {
    const char* key = NULL;
    int type = 0;
    const void* value = NULL;
    TRY(TRITONBACKEND_RequestParameter(request, i, &key, &type, &value));
    if (type == kParameterInt && strcmp(key, "launches") == 0) {
      *launches = *(const int64_t*)value;
    }
  }
  return NULL;
}

static Error* Launch(Request* request, CUdeviceptr from, CUdeviceptr into, uint64_t count) {
  int64_t launches = 1;
  TRY(CountLaunches(request, &launches));
  void* arguments[] = {&from, &into, &count};
  const unsigned blocks = (count + kThreadsInBlock - 1) / kThreadsInBlock;
  for (int64_t i = 0; i < launches; ++i) {
    CUDA(cuLaunchKernel, kernel, blocks, 1, 1, kThreadsInBlock, 1, 1, 0, NULL, arguments, NULL);
  }
  CUDA(cuStreamSynchronize, NULL);
  return NULL;
}

static Error* AddOne(Request* request, Response* response) {
  Input* input = NULL;
  int datatype = 0;
  const int64_t* shape = NULL;
  uint32_t rank = 0;
  uint64_t size = 0;
  uint32_t buffers = 0;
  TRY(CheckShapeTensor(request));
  TRY(TRITONBACKEND_RequestInput(request, "INPUT0", &input));
  TRY(TRITONBACKEND_InputProperties(input, NULL, &datatype, &shape, &rank, &size, &buffers));

  Output* output = NULL;
  void* buffer = NULL;
  int memory = kMemoryGpu;
  int64_t device = ordinal;
  TRY(TRITONBACKEND_ResponseOutput(response, &output, "OUTPUT0", datatype, shape, rank));
  TRY(TRITONBACKEND_OutputBuffer(output, &buffer, size, &memory, &device));
  if (size == 0) {
    return NULL;
  }

  CUdeviceptr from = 0;
  CUDA(cuCtxSetCurrent, context);
  TRY(PlaceInput(input, size, buffers, &from));
  if (memory == kMemoryGpu) {
    return Launch(request, from, (CUdeviceptr)buffer, size / sizeof(float));
  }
  TRY(Reserve(&output_scratch, size));
  TRY(Launch(request, from, output_scratch.address, size / sizeof(float)));
  CUDA(cuMemcpyDtoH, buffer, output_scratch.address, size);
  return NULL;
}

Error* TRITONBACKEND_ModelInstanceInitialize(Instance* instance) {
  // The emulated driver is preloaded, whereas a real one is a library of its own.
  driver = dlopen(dlsym(RTLD_DEFAULT, "cuLaunchKernel") ? NULL : "libcuda.so.1", RTLD_NOW);
  if (driver == NULL) {
    return TRITONSERVER_ErrorNew(kErrorUnsupported, dlerror());
  }
  Model* model = NULL;
  int kind = 0;
  const char* folder = NULL;
  TRY(TRITONBACKEND_ModelInstanceModel(instance, &model));
  TRY(TRITONBACKEND_ModelRepository(model, &kind, &folder));
  char path[4096];
  (void)snprintf(path, sizeof path, "%s/1/add_one.fatbin", folder);

  CUdevice device = 0;
  CUmodule module = NULL;
  TRY(TRITONBACKEND_ModelInstanceDeviceId(instance, &ordinal));
  CUDA(cuInit, 0);
  CUDA(cuDeviceGet, &device, ordinal);
  CUDA(cuDevicePrimaryCtxRetain, &context, device);
  CUDA(cuCtxSetCurrent, context);
  CUDA(cuModuleLoad, &module, path);
  CUDA(cuModuleGetFunction, &kernel, module, "add_one");
  return NULL;
}

Error* TRITONBACKEND_ModelInstanceExecute(Instance* instance, Request** requests, uint32_t count) {
  (void)instance;
  return AnswerEach(requests, count, AddOne);
}
