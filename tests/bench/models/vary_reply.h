// With an output in shared memory, a model's replies would all be the same bytes, and whoever
// remembered the last one could skip parsing the next.
#pragma once

#include <stdlib.h>

#include "triton_backend.h"

// Numbers the replies of a model's one instance, if Triton has BENCH_VARY_REPLIES set.
static inline Error* VaryReply(Response* response) {
  static int varies = -1;
  static int64_t number = 0;
  if (varies < 0) {
    varies = getenv("BENCH_VARY_REPLIES") != NULL;
  }
  return varies ? TRITONBACKEND_ResponseSetIntParameter(response, "reply", ++number) : NULL;
}
