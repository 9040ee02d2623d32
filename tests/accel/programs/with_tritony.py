"""Arguments: Triton's HTTP and gRPC addresses."""

import sys

import numpy as np
from tritony import InferenceClient

images = np.random.default_rng(0).integers(0, 256, (40, 200, 300, 3), np.uint8)
expected = images.sum(axis=(1, 2, 3)).tolist()
for protocol, url, run_async in [
    ("http", sys.argv[1], True),
    ("grpc", sys.argv[2], True),
    ("grpc", sys.argv[2], False),
]:
    client = InferenceClient.create_with(
        "image_sum", url, 3, protocol=protocol, run_async=run_async
    )
    sums = client(images).ravel().tolist()
    assert sums == expected
    print(protocol, sums)
