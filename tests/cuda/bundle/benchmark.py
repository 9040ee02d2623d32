"""Times the way from a tensor on the GPU, through the model `add_one`, to a result on the GPU."""

import base64
import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

import tensorlease
from cuda.bundle.probes import triton_with_kernel
from cuda.bundle.tensors import DriverTensors, Span, TorchTensors
from cuda.harness.client import BLOCK
from cuda.harness.driver import Driver
from cuda.harness.machine import REHEARSAL
from support import Daemon, Triton, wait_until

BYTE_SIZES = {"588 KiB": 588 << 10, "6 MB": 6_220_800, "19 MB": 19_267_584}
if not REHEARSAL:  # The emulated GPU has no room for these.
    BYTE_SIZES |= {"100 MB": 100_000_000, "400 MB": 400_000_000}
ROUNDS, SECONDS_A_ROUND = 3, 0.01 if REHEARSAL else 0.2

LEASE, INLINE = "GPU lease", "inline"
BY_HAND = {"region, HTTP": tritonclient.http, "region, gRPC": tritonclient.grpc}

Way = Callable[[], Any]
"""Makes one request, and gives the result on the GPU."""


class Ways:
    """Each way to send `count` values, set up once. All of it is undone by `stack`."""

    def __init__(self, stack: contextlib.ExitStack, count: int) -> None:
        self._stack, self._count = stack, count
        self._driver = Driver()
        self._driver.use(0)
        self._tensors = DriverTensors(self._driver) if REHEARSAL else TorchTensors()
        self._values = (np.arange(count) % 1000).astype(np.float32)
        self._on_host = np.empty_like(self._values)
        self._source, self._result = (self._tensors.view(self._allocate()) for _ in range(2))
        self._tensors.upload(self._source, self._values)

    def gpu_lease(self, socket: str) -> Way:
        io = self._lease(socket, "cuda")
        target = self._tensors.view(io["INPUT0"])

        def run() -> Any:
            self._tensors.copy(target, self._source)
            return self._tensors.view(io.infer()["OUTPUT0"])

        return run

    def host_lease(self, socket: str) -> Way:
        io = self._lease(socket, "host")

        def run() -> Any:
            self._tensors.download(io["INPUT0"], self._source)
            self._tensors.upload(self._result, io.infer()["OUTPUT0"])
            return self._result

        return run

    def kept_region(self, triton: Triton, api: Any) -> Way:
        """CUDA shared memory as tritonclient's users keep it, straight to Triton."""
        client, input_, output = self._triton_client(triton, api)
        views = []
        for tensor in input_, output:
            span, name = self._allocate(), f"{api.__name__}.{tensor.name()}"
            handle = base64.b64encode(self._driver.export(span.pointer))
            client.register_cuda_shared_memory(name, handle, 0, self._values.nbytes)
            self._stack.callback(wait_to_unregister, client, name)
            tensor.set_shared_memory(name, self._values.nbytes)
            views.append(self._tensors.view(span))

        def run() -> Any:
            self._tensors.copy(views[0], self._source)
            self._tensors.wait()
            client.infer("add_one", [input_], outputs=[output])
            return views[1]

        return run

    def inline(self, triton: Triton) -> Way:
        client, input_, output = self._triton_client(triton, tritonclient.grpc)

        def run() -> Any:
            self._tensors.download(self._on_host, self._source)
            input_.set_data_from_numpy(self._on_host)
            answer = client.infer("add_one", [input_], outputs=[output])
            self._tensors.upload(self._result, answer.as_numpy("OUTPUT0"))
            return self._result

        return run

    def check(self, way: Way) -> None:
        """It warms up, too."""
        self._tensors.upload(self._result, self._values)
        self._tensors.download(self._on_host, way())
        assert np.array_equal(self._on_host, self._values + 1), "a wrong answer"

    def time(self, way: Way) -> list[float]:
        times: list[float] = []
        while sum(times) < SECONDS_A_ROUND:
            started = time.perf_counter()
            way()
            self._tensors.wait()
            times.append(time.perf_counter() - started)
        return times

    def _allocate(self) -> Span:
        pointer = self._driver.allocate(-(-self._values.nbytes // BLOCK) * BLOCK)
        self._stack.callback(self._driver.free, pointer)
        return Span(pointer, self._count)

    def _lease(self, socket: str, memory: Any) -> Any:
        client = self._stack.enter_context(tensorlease.connect(socket))
        shapes = {"INPUT0": [self._count], "OUTPUT0": [self._count]}
        lease = client.model("add_one").lease(shapes=shapes, memory=memory, wait=30)
        return self._stack.enter_context(lease)

    def _triton_client(self, triton: Triton, api: Any) -> tuple[Any, Any, Any]:
        address = triton.http_address if api is tritonclient.http else triton.grpc_address
        client = self._stack.enter_context(api.InferenceServerClient(address))
        input_ = api.InferInput("INPUT0", [self._count], "FP32")
        return client, input_, api.InferRequestedOutput("OUTPUT0")


def wait_to_unregister(client: Any, name: str) -> None:
    """Just after a reply, Triton may still say that the region is in use."""

    def is_gone() -> bool:
        with contextlib.suppress(InferenceServerException):
            client.unregister_cuda_shared_memory(name)
            return True
        return False

    wait_until(is_gone, f"Triton to let go of {name}")


def measure(triton: Triton, socket: str, byte_size: int) -> dict[str, float]:
    """The median seconds of each way that works. They take turns, so that drift hits all alike."""
    with contextlib.ExitStack() as stack:
        ways = Ways(stack, byte_size // 4)
        makers: dict[str, Callable[[], Way]] = {
            LEASE: lambda: ways.gpu_lease(socket),
            **{name: lambda a=api: ways.kept_region(triton, a) for name, api in BY_HAND.items()},
            "host lease": lambda: ways.host_lease(socket),
            INLINE: lambda: ways.inline(triton),
        }
        ready = {}
        for name, make in makers.items():
            try:
                ways.check(way := make())
                ready[name] = way
            except Exception as error:
                print(f"{name} FAILED: {type(error).__name__}: {error}")
        times: dict[str, list[float]] = {name: [] for name in ready}
        for _ in range(ROUNDS):
            for name, way in ready.items():
                times[name] += ways.time(way)
    return {name: statistics.median(each) for name, each in times.items()}


def judge(size: str, medians: dict[str, float]) -> None:
    ratio = medians[LEASE] / min(medians[name] for name in BY_HAND)
    verdict = "met" if ratio <= 1 else "MISSED"
    print(f"  the lease takes {ratio:.2f}x the faster region. At most 1.0x: {verdict}")
    if size == "19 MB":
        gain = medians[INLINE] / medians[LEASE]
        verdict = "met" if gain >= 20 else "MISSED"
        print(f"  the lease is {gain:.1f}x faster than inline. At least 20x: {verdict}")


def main() -> int:
    """A missed target is a finding. Only a way that does not work is a failure."""
    print("Median microseconds.", "EMULATED, without torch: they mean nothing." * REHEARSAL)
    status = 0
    with triton_with_kernel() as triton, Daemon(triton, http=True) as daemon:
        for size, byte_size in BYTE_SIZES.items():
            medians = measure(triton, daemon.socket, byte_size)
            print(f"{size}:", "; ".join(f"{name} {1e6 * t:.0f}" for name, t in medians.items()))
            if len(medians) == 3 + len(BY_HAND):
                judge(size, medians)
            else:
                status = 1
    return status


if __name__ == "__main__":
    raise SystemExit(main())
