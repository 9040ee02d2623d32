"""A detector finds any number of boxes in a frame, and a second model gets a crop of each.

`image_sum` stands in for a classifier. It takes at most 32 images at once, and no empty batch.
With `split=True` neither limit matters: the daemon sends as many batches as the crops need.
"""

import numpy as np
from numpy.typing import NDArray

import tensorlease

SIDE = 8
MOST_CROPS = 100

Image = NDArray[np.uint8]


def crop(frame: Image, boxes: NDArray[np.float32], out: Image) -> None:
    for row, (left, top) in enumerate(boxes[:, :2].astype(int)):
        out[row] = frame[top : top + SIDE, left : left + SIDE]


def main() -> None:
    # The frame grows brighter from left to right, so each crop has a score of its own.
    frame = np.empty((512, 512, 3), np.uint8)
    frame[:] = (np.arange(512) // 4)[:, np.newaxis]

    with tensorlease.connect(name="crops") as client:
        detector, classifier = client.model("detector"), client.model("image_sum")

        with classifier.lease(shapes={"IMAGES": (MOST_CROPS, SIDE, SIDE, 3)}, split=True) as io:
            for count in (3, 0, 21, 70):
                boxes = detector.infer({"COUNT": [count]})["BOXES"]
                shape = (len(boxes), SIDE, SIDE, 3)

                # Simplest: an ordinary array.
                crops = np.empty(shape, np.uint8)
                crop(frame, boxes, out=crops)
                scores = classifier.infer({"IMAGES": crops}, split=True)["SUM"]
                print(len(boxes), "crops", scores.ravel().tolist())

                # Fastest: cut them straight into the lease.
                io.reshape({"IMAGES": shape})
                crop(frame, boxes, out=io["IMAGES"])
                print(len(boxes), "crops", io.infer()["SUM"].ravel().tolist())


if __name__ == "__main__":
    main()
