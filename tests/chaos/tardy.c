// A Triton backend that can be told to write its output late, and that has state.
//
// Its input is UINT32 values, of which the first is a delay in microseconds. Each output value is
// the complement of the input's. In a sequence, the last values of the earlier steps are added
// first.

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "triton_backend.h"

enum { kSequenceStart = 1 };

// An instance has a thread of its own, and serves one sequence at a time.
static _Thread_local uint32_t carry;

static Error* Gather(Input* input, uint32_t pieces, char* into) {
  for (uint32_t i = 0; i < pieces; ++i) {
    const void* piece = NULL;
    uint64_t size = 0;
    int memory = kMemoryCpu;
    int64_t device = 0;
    TRY(TRITONBACKEND_InputBuffer(input, i, &piece, &size, &memory, &device));
    memcpy(into, piece, size);
    into += size;
  }
  return NULL;
}

static Error* Compute(Request* request, uint32_t* values, uint64_t count) {
  uint32_t flags = 0;
  uint64_t sequence = 0;
  TRY(TRITONBACKEND_RequestFlags(request, &flags));
  TRY(TRITONBACKEND_RequestCorrelationId(request, &sequence));
  if (values[0] > 0) {
    usleep(values[0]);
  }
  const uint32_t earlier = sequence == 0 || (flags & kSequenceStart) ? 0 : carry;
  carry = earlier + values[count - 1];
  for (uint64_t i = 0; i < count; ++i) {
    values[i] = ~(values[i] + earlier);
  }
  return NULL;
}

// `values` is room for a private copy, so that the output is not touched until after the delay.
static Error* AnswerWith(uint32_t* values, Request* request, Input* input, Response* response) {
  int datatype = 0;
  const int64_t* shape = NULL;
  uint64_t size = 0;
  uint32_t pieces = 0;
  TRY(TRITONBACKEND_InputProperties(input, NULL, &datatype, &shape, NULL, &size, &pieces));
  TRY(Gather(input, pieces, (char*)values));
  TRY(Compute(request, values, size / sizeof *values));

  Output* output = NULL;
  void* buffer = NULL;
  int memory = kMemoryCpu;
  int64_t device = 0;
  TRY(TRITONBACKEND_ResponseOutput(response, &output, "OUTPUT0", datatype, shape, 1));
  TRY(TRITONBACKEND_OutputBuffer(output, &buffer, size, &memory, &device));
  memcpy(buffer, values, size);
  return NULL;
}

static Error* Answer(Request* request, Response* response) {
  Input* input = NULL;
  uint64_t size = 0;
  TRY(TRITONBACKEND_RequestInputByIndex(request, 0, &input));
  TRY(TRITONBACKEND_InputProperties(input, NULL, NULL, NULL, NULL, &size, NULL));
  uint32_t* values = size > 0 ? malloc(size) : NULL;
  if (!values) {
    return TRITONSERVER_ErrorNew(kErrorUnsupported, "the input is empty, or too large");
  }
  Error* error = AnswerWith(values, request, input, response);
  free(values);
  return error;
}

Error* TRITONBACKEND_ModelInstanceExecute(Instance* instance, Request** requests, uint32_t count) {
  (void)instance;
  return AnswerEach(requests, count, Answer);
}
