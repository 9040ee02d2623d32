"""Copies a large array on two cores, since one does not use all that memory can deliver."""

from __future__ import annotations

import os
import threading

import numpy as np

from tensorlease._datatypes import Array

LEAST_SHARED_BYTES = 8 << 20
"""Below this, starting a thread takes most of what it saves."""


def copy_large(target: Array, source: Array) -> None:
    """Both have one type and shape, and do not overlap. `target` is packed.

    If the caller is interrupted, the helper writes on. So `target` must be a view that holds its
    lease, and no one else's.
    """
    if not source.flags.c_contiguous or len(os.sched_getaffinity(0)) == 1:
        target[...] = source
        return
    half = source.size // 2
    into, out_of = target.reshape(-1), source.reshape(-1)
    helper = threading.Thread(
        target=np.copyto, args=(into[:half], out_of[:half]), name="tensorlease-copy", daemon=True
    )
    try:
        helper.start()
    except RuntimeError:  # The process may have no more threads.
        target[...] = source
        return
    into[half:] = out_of[half:]
    helper.join()
