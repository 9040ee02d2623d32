// A Triton backend that gives back what it gets: each INPUTx as OUTPUTx, any other input under its
// own name, and the request's parameters as the response's. It loads in a millisecond, and can do
// what the Python backend cannot: BF16, shape tensors and response parameters.

#include <stdio.h>
#include <string.h>

#include "triton_backend.h"

// The first value of the last SHAPE input, by which a test sees a request that the daemon made up.
static _Atomic int32_t previous_shape;

static Error* HostOnly(int memory) {
  if (memory == kMemoryGpu) {
    return TRITONSERVER_ErrorNew(kErrorUnsupported, "the echo backend takes host memory only");
  }
  return NULL;
}

static Error* Gather(Input* input, char* into) {
  uint32_t count = 0;
  TRY(TRITONBACKEND_InputProperties(input, NULL, NULL, NULL, NULL, NULL, &count));
  for (uint32_t i = 0; i < count; ++i) {
    const void* buffer = NULL;
    uint64_t size = 0;
    int memory = kMemoryCpu;
    int64_t device = 0;
    TRY(TRITONBACKEND_InputBuffer(input, i, &buffer, &size, &memory, &device));
    TRY(HostOnly(memory));
    memcpy(into, buffer, size);
    into += size;
  }
  return NULL;
}

static Error* IsRequested(Request* request, const char* output, bool* requested) {
  uint32_t count = 0;
  TRY(TRITONBACKEND_RequestOutputCount(request, &count));
  for (uint32_t i = 0; i < count; ++i) {
    const char* name = NULL;
    TRY(TRITONBACKEND_RequestOutputName(request, i, &name));
    *requested |= strcmp(name, output) == 0;
  }
  return NULL;
}

static Error* EchoShape(Input* input, Response* response) {
  int32_t values[2] = {0};
  TRY(Gather(input, (char*)values));
  TRY(TRITONBACKEND_ResponseSetIntParameter(response, "seen_shape", values[0]));
  TRY(TRITONBACKEND_ResponseSetIntParameter(response, "previous_shape", previous_shape));
  previous_shape = values[0];
  return NULL;
}

static Error* EchoInput(Request* request, Input* input, Response* response) {
  const char* name = NULL;
  int datatype = 0;
  const int64_t* shape = NULL;
  uint32_t rank = 0;
  uint64_t size = 0;
  TRY(TRITONBACKEND_InputProperties(input, &name, &datatype, &shape, &rank, &size, NULL));
  if (strcmp(name, "SHAPE") == 0 && size == 2 * sizeof(int32_t)) {
    return EchoShape(input, response);
  }

  char renamed[256];
  if (strncmp(name, "INPUT", strlen("INPUT")) == 0) {
    (void)snprintf(renamed, sizeof renamed, "OUTPUT%s", name + strlen("INPUT"));
    name = renamed;
  }
  bool requested = false;
  TRY(IsRequested(request, name, &requested));
  if (!requested) {
    return NULL;
  }

  Output* output = NULL;
  void* buffer = NULL;
  int memory = kMemoryCpu;
  int64_t device = 0;
  TRY(TRITONBACKEND_ResponseOutput(response, &output, name, datatype, shape, rank));
  TRY(TRITONBACKEND_OutputBuffer(output, &buffer, size, &memory, &device));
  TRY(HostOnly(memory));
  return size == 0 ? NULL : Gather(input, buffer);
}

static Error* EchoParameter(Request* request, uint32_t index, Response* response) {
  const char* key = NULL;
  int type = 0;
  const void* value = NULL;
  TRY(TRITONBACKEND_RequestParameter(request, index, &key, &type, &value));
  switch (type) {
    case kParameterString:
      return TRITONBACKEND_ResponseSetStringParameter(response, key, value);
    case kParameterInt:
      return TRITONBACKEND_ResponseSetIntParameter(response, key, *(const int64_t*)value);
    case kParameterBool:
      return TRITONBACKEND_ResponseSetBoolParameter(response, key, *(const bool*)value);
    case kParameterDouble:
      return TRITONBACKEND_ResponseSetDoubleParameter(response, key, *(const double*)value);
    default:
      return TRITONSERVER_ErrorNew(kErrorUnsupported, "a parameter of an unknown type");
  }
}

static Error* EchoTextId(Request* request, Response* response) {
  const char* id = NULL;
  Error* not_text = TRITONBACKEND_RequestCorrelationIdString(request, &id);
  if (not_text) {
    TRITONSERVER_ErrorDelete(not_text);
    return NULL;
  }
  return TRITONBACKEND_ResponseSetStringParameter(response, "seen_text_id", id);
}

static Error* EchoOptions(Request* request, Response* response) {
  const char* id = NULL;
  uint64_t priority = 0;
  uint32_t count = 0;
  TRY(TRITONBACKEND_RequestId(request, &id));
  TRY(TRITONBACKEND_ResponseSetStringParameter(response, "seen_id", id));
  TRY(TRITONSERVER_InferenceRequestPriorityUInt64(request, &priority));
  TRY(TRITONBACKEND_ResponseSetIntParameter(response, "seen_priority", (int64_t)priority));
  TRY(TRITONBACKEND_RequestParameterCount(request, &count));
  for (uint32_t i = 0; i < count; ++i) {
    TRY(EchoParameter(request, i, response));
  }
  return NULL;
}

static Error* Echo(Request* request, Response* response) {
  uint32_t count = 0;
  TRY(TRITONBACKEND_RequestInputCount(request, &count));
  for (uint32_t i = 0; i < count; ++i) {
    Input* input = NULL;
    TRY(TRITONBACKEND_RequestInputByIndex(request, i, &input));
    TRY(EchoInput(request, input, response));
  }
  TRY(EchoTextId(request, response));
  return EchoOptions(request, response);
}

Error* TRITONBACKEND_ModelInstanceExecute(Instance* instance, Request** requests, uint32_t count) {
  (void)instance;
  return AnswerEach(requests, count, Echo);
}
