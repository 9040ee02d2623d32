"""What is sent to which model, and what must come back."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

SIZES = {
    "64 B": 64,
    "64 KiB": 64 << 10,
    "588 KiB": 3 * 224 * 224 * 4,  # One FP32 image for a classifier.
    "6 MB": 1080 * 1920 * 3,  # One frame of 1080p.
    "19 MB": 32 * 3 * 224 * 224 * 4,  # A batch of 32 such images.
}
BYTE_VALUES = range(1, 256)


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: type[np.generic]
    shape: tuple[int, ...]

    @property
    def byte_size(self) -> int:
        return int(np.prod(self.shape)) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Workload:
    model: str
    input: Tensor
    output: Tensor
    answers: Mapping[int, float]
    """The output's last element, by the value that fills the input."""


def probe(size: int) -> Workload:
    """The model costs the same at every size, so the times are those of the transport."""
    answers = {value: size + 3 * value for value in BYTE_VALUES}
    data = Tensor("DATA", np.uint8, (size,))
    return Workload("probe", data, Tensor("SUM", np.int64, (1,)), answers)


def flood() -> Workload:
    answers = {value: value for value in BYTE_VALUES}
    output = Tensor("FLOOD", np.uint8, (SIZES["19 MB"],))
    return Workload("flood", Tensor("DATA", np.uint8, (64,)), output, answers)
