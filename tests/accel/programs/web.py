"""A WSGI application with a client for each request, as many have."""

import os

import numpy as np
import tritonclient.http as triton


def application(environ, start_response):
    data = np.full(100_000, int(environ["QUERY_STRING"]), np.uint8)
    tensor = triton.InferInput("INPUT0", [data.size], "UINT8").set_data_from_numpy(data)
    with triton.InferenceServerClient(os.environ["TRITON"]) as client:
        answer = client.infer("identity_uint8", [tensor]).as_numpy("OUTPUT0")
    start_response("200 OK", [])
    return [str(np.unique(answer)).encode()]
