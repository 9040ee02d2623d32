"""Sends bytes inline through Triton's API, and checks them: `large_request.py TARGET CALL SIZE`."""

import sys

import numpy as np
from tritonclient import grpc as triton

target, call, size = sys.argv[1:]
values = np.resize(np.arange(251, dtype=np.uint8), int(size))
inputs = [triton.InferInput("INPUT0", values.shape, "UINT8").set_data_from_numpy(values)]
with triton.InferenceServerClient(target) as client:
    if call == "unary":
        results = [client.infer("identity_uint8", inputs)]
    else:
        results = []
        client.start_stream(lambda result, error: results.append(error or result))
        client.async_stream_infer("identity_uint8", inputs)
        client.stop_stream()
assert np.array_equal(results[0].as_numpy("OUTPUT0"), values)
