// A Triton backend with a large answer: every byte of it is the first byte of the input.

#include <stddef.h>
#include <string.h>

#include "triton_backend.h"
#include "vary_reply.h"

enum { kTypeUint8 = 2, kOutputBytes = 32 * 3 * 224 * 224 * 4 };

static Error* Answer(Request* request, Response* response) {
  const int64_t shape[] = {kOutputBytes};
  Input* input = NULL;
  Output* output = NULL;
  const void* data = NULL;
  void* flood = NULL;
  uint64_t length = 0;
  int memory = kMemoryCpu;
  int64_t device = 0;
  TRY(VaryReply(response));
  TRY(TRITONBACKEND_RequestInputByIndex(request, 0, &input));
  TRY(TRITONBACKEND_InputBuffer(input, 0, &data, &length, &memory, &device));
  TRY(TRITONBACKEND_ResponseOutput(response, &output, "FLOOD", kTypeUint8, shape, 1));
  TRY(TRITONBACKEND_OutputBuffer(output, &flood, kOutputBytes, &memory, &device));
  memset(flood, *(const uint8_t*)data, kOutputBytes);
  return NULL;
}

Error* TRITONBACKEND_ModelInstanceExecute(Instance* instance, Request** requests, uint32_t count) {
  (void)instance;
  return AnswerEach(requests, count, Answer);
}
