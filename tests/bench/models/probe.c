// A Triton backend that costs the same at every size, so that a benchmark sees only the transport.
// Its answer is the sum of the input's size and of its first, middle and last bytes.

#include <stddef.h>

#include "triton_backend.h"
#include "vary_reply.h"

enum { kTypeInt64 = 9 };

// An input that came inline may be in several pieces.
static Error* Probe(Input* input, int64_t* sum) {
  uint64_t size = 0;
  uint32_t pieces = 0;
  TRY(TRITONBACKEND_InputProperties(input, NULL, NULL, NULL, NULL, &size, &pieces));
  const uint64_t positions[] = {0, size / 2, size - 1};

  *sum = (int64_t)size;
  uint64_t start = 0;
  for (uint32_t i = 0; i < pieces; ++i) {
    const void* piece = NULL;
    uint64_t length = 0;
    int memory = kMemoryCpu;
    int64_t device = 0;
    TRY(TRITONBACKEND_InputBuffer(input, i, &piece, &length, &memory, &device));
    for (size_t j = 0; j < sizeof positions / sizeof *positions; ++j) {
      if (positions[j] >= start && positions[j] < start + length) {
        *sum += ((const uint8_t*)piece)[positions[j] - start];
      }
    }
    start += length;
  }
  return NULL;
}

static Error* Answer(Request* request, Response* response) {
  const int64_t shape[] = {1};
  Input* input = NULL;
  Output* output = NULL;
  void* sum = NULL;
  int memory = kMemoryCpu;
  int64_t device = 0;
  TRY(VaryReply(response));
  TRY(TRITONBACKEND_RequestInputByIndex(request, 0, &input));
  TRY(TRITONBACKEND_ResponseOutput(response, &output, "SUM", kTypeInt64, shape, 1));
  TRY(TRITONBACKEND_OutputBuffer(output, &sum, sizeof(int64_t), &memory, &device));
  return Probe(input, sum);
}

Error* TRITONBACKEND_ModelInstanceExecute(Instance* instance, Request** requests, uint32_t count) {
  (void)instance;
  return AnswerEach(requests, count, Answer);
}
