"""An ordinary Triton program, which sends frames of 1080p inline."""

import sys
import time

import numpy as np
import tritonclient.http as triton

FRAMES = 30

client = triton.InferenceServerClient(sys.argv[1])
frame = np.empty((1, 1080, 1920, 3), np.uint8)
seconds = []
for brightness in range(FRAMES):
    frame.fill(brightness)
    start = time.perf_counter()
    images = triton.InferInput("IMAGES", list(frame.shape), "UINT8")
    images.set_data_from_numpy(frame)
    total = client.infer("image_sum", [images]).as_numpy("SUM").item()
    seconds.append(time.perf_counter() - start)
    np.testing.assert_equal(total, brightness * frame.size)
print(f"{FRAMES} right answers, {1000 * np.median(seconds):.1f} ms a frame")
