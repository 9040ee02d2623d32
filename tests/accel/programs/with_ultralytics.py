"""Arguments: Triton's HTTP and gRPC addresses."""

import sys

import numpy as np
from ultralytics import YOLO

frames = np.random.default_rng(0).integers(0, 256, (3, 360, 640, 3), np.uint8)
for url in f"http://{sys.argv[1]}/yolo", f"grpc://{sys.argv[2]}/yolo":
    model = YOLO(url, task="detect")
    for frame in frames:
        [result] = model(frame, verbose=False)
        assert len(result.boxes) > 0
        print(result.boxes.data.tolist())
