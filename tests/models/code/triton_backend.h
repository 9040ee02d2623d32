// Our own declaration of the few functions of Triton's backend API that the test models call.
// The server's process provides them. Each returns an error, or NULL.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct Error Error;
typedef struct Model Model;
typedef struct Instance Instance;
typedef struct Request Request;
typedef struct Response Response;
typedef struct Input Input;
typedef struct Output Output;

enum { kErrorUnsupported = 5 };
enum { kMemoryCpu = 0, kMemoryGpu = 2 };
enum { kParameterString, kParameterInt, kParameterBool, kParameterDouble };
enum { kResponseFinal = 1, kReleaseAll = 1 };

Error* TRITONSERVER_ErrorNew(int code, const char* message);
void TRITONSERVER_ErrorDelete(Error* error);
Error* TRITONSERVER_InferenceRequestPriorityUInt64(Request* request, uint64_t* priority);

Error* TRITONBACKEND_ModelInstanceDeviceId(Instance* instance, int32_t* device);
Error* TRITONBACKEND_ModelInstanceModel(Instance* instance, Model** model);
Error* TRITONBACKEND_ModelRepository(Model* model, int* kind, const char** folder);

Error* TRITONBACKEND_RequestInput(Request* request, const char* name, Input** input);
Error* TRITONBACKEND_RequestId(Request* request, const char** id);
Error* TRITONBACKEND_RequestFlags(Request* request, uint32_t* flags);
Error* TRITONBACKEND_RequestCorrelationId(Request* request, uint64_t* id);
Error* TRITONBACKEND_RequestCorrelationIdString(Request* request, const char** id);
Error* TRITONBACKEND_RequestParameterCount(Request* request, uint32_t* count);
Error* TRITONBACKEND_RequestParameter(Request* request, uint32_t index, const char** key, int* type,
                                      const void** value);
Error* TRITONBACKEND_RequestInputCount(Request* request, uint32_t* count);
Error* TRITONBACKEND_RequestInputByIndex(Request* request, uint32_t index, Input** input);
Error* TRITONBACKEND_RequestOutputCount(Request* request, uint32_t* count);
Error* TRITONBACKEND_RequestOutputName(Request* request, uint32_t index, const char** name);
Error* TRITONBACKEND_RequestRelease(Request* request, uint32_t flags);

Error* TRITONBACKEND_InputProperties(Input* input, const char** name, int* datatype,
                                     const int64_t** shape, uint32_t* rank, uint64_t* byte_size,
                                     uint32_t* buffer_count);
Error* TRITONBACKEND_InputBuffer(Input* input, uint32_t index, const void** buffer,
                                 uint64_t* byte_size, int* memory, int64_t* device);

Error* TRITONBACKEND_ResponseNew(Response** response, Request* request);
Error* TRITONBACKEND_ResponseOutput(Response* response, Output** output, const char* name,
                                    int datatype, const int64_t* shape, uint32_t rank);
Error* TRITONBACKEND_OutputBuffer(Output* output, void** buffer, uint64_t byte_size, int* memory,
                                  int64_t* device);
Error* TRITONBACKEND_ResponseSetStringParameter(Response* response, const char* key,
                                                const char* value);
Error* TRITONBACKEND_ResponseSetIntParameter(Response* response, const char* key, int64_t value);
Error* TRITONBACKEND_ResponseSetBoolParameter(Response* response, const char* key, bool value);
Error* TRITONBACKEND_ResponseSetDoubleParameter(Response* response, const char* key, double value);
Error* TRITONBACKEND_ResponseSend(Response* response, uint32_t flags, Error* error);

#define TRY(call)           \
  do {                      \
    Error* failed = (call); \
    if (failed) {           \
      return failed;        \
    }                       \
  } while (0)

// Sends each request the response that `answer` fills in, or its error, and releases it.
static inline Error* AnswerEach(Request** requests, uint32_t count,
                                Error* (*answer)(Request*, Response*)) {
  for (uint32_t i = 0; i < count; ++i) {
    Response* response = NULL;
    TRY(TRITONBACKEND_ResponseNew(&response, requests[i]));
    Error* error = answer(requests[i], response);
    TRY(TRITONBACKEND_ResponseSend(response, kResponseFinal, error));
    if (error) {
      TRITONSERVER_ErrorDelete(error);
    }
    TRY(TRITONBACKEND_RequestRelease(requests[i], kReleaseAll));
  }
  return NULL;
}
