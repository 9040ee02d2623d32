"""A camera loop on `image_sum`: frame n+1 is captured into one slot while frame n is inferred."""

from collections import deque
from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

import tensorlease

FRAME = (1, 1080, 1920, 3)
FRAMES = 12
SLOTS = 3

InFlight = tuple[tensorlease.ModelLease, Future[tensorlease.Result]]


def capture(number: int, out: NDArray[np.uint8]) -> None:
    """Stands for a decoder, which writes each frame once, straight to where Triton reads it."""
    out[:] = number


def report(slot: tensorlease.ModelLease, answer: Future[tensorlease.Result]) -> None:
    with slot:
        print("brightness", answer.result()["SUM"].item() // np.prod(FRAME))


def main() -> None:
    with tensorlease.connect(name="camera") as client:
        model = client.model("image_sum")
        with model.ring(SLOTS, shapes={"IMAGES": FRAME}) as ring:
            in_flight: deque[InFlight] = deque()
            for number in range(FRAMES):
                if len(in_flight) == SLOTS:
                    report(*in_flight.popleft())
                slot = ring.acquire(timeout=10)
                capture(number, out=slot["IMAGES"])
                in_flight.append((slot, slot.submit(timeout=10)))
            while in_flight:
                report(*in_flight.popleft())


if __name__ == "__main__":
    main()
