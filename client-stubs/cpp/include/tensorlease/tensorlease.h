// The C++ client of the tensorlease daemon. Start from Connect, in client.h.
#pragma once

#include "tensorlease/client.h"    // IWYU pragma: export
#include "tensorlease/error.h"     // IWYU pragma: export
#include "tensorlease/lease.h"     // IWYU pragma: export
#include "tensorlease/model.h"     // IWYU pragma: export
#include "tensorlease/request.h"   // IWYU pragma: export
#include "tensorlease/sequence.h"  // IWYU pragma: export
#include "tensorlease/tensor.h"    // IWYU pragma: export
