"""The few things that the benchmark does with FP32 vectors on the GPU."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from cuda.harness.driver import Driver


@dataclasses.dataclass
class Span:
    """A vector in GPU memory."""

    pointer: int
    size: int

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": (self.size,),
            "typestr": "<f4",
            "data": (self.pointer, False),
        }


class TorchTensors:
    def __init__(self) -> None:
        import torch

        self._torch = torch
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")

    def view(self, array: Any) -> Any:
        if isinstance(array, Span):
            return self._torch.as_tensor(array, device="cuda")
        return self._torch.from_dlpack(array)

    def copy(self, target: Any, source: Any) -> None:
        target.copy_(source)

    def upload(self, target: Any, source: np.ndarray) -> None:
        target.copy_(self._torch.from_numpy(source))

    def download(self, target: np.ndarray, source: Any) -> None:
        self._torch.from_numpy(target).copy_(source)

    def wait(self) -> None:
        self._torch.cuda.current_stream().synchronize()


class DriverTensors:
    """Takes torch's place on the emulated driver, which torch cannot use."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def view(self, array: Any) -> Span:
        interface = array.__cuda_array_interface__
        return Span(interface["data"][0], interface["shape"][0])

    def copy(self, target: Span, source: Span) -> None:
        self._driver.copy(target.pointer, source.pointer, 4 * source.size)

    def upload(self, target: Span, source: np.ndarray) -> None:
        self._driver.write(target.pointer, source.tobytes())

    def download(self, target: np.ndarray, source: Span) -> None:
        target[:] = np.frombuffer(self._driver.read(source.pointer, target.nbytes), np.float32)

    def wait(self) -> None:
        self._driver.synchronize()
