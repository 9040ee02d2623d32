"""Prints facts about a real driver that the emulated one could only guess. Usage: probes NAME."""

import contextlib
import ctypes
import importlib
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cuda.bundle import sandbox
from cuda.harness.driver import Driver
from cuda.harness.kernel import add_kernel_model, compile_kernel
from cuda.harness.kernel_app import KernelApp
from cuda.harness.machine import REHEARSAL, Machine
from cuda.harness.remote import Remote
from cuda.harness.sharing import why_not_shared
from support import Daemon, Triton, wait_until

STRANGER, OTHER_STRANGER = 54321, 54322
CLONE_NEWIPC, CLONE_NEWPID = 0x08000000, 0x20000000
FORBIDDEN = {
    "SystemCallFilter": "import os; os.chroot('/')",
    "MemoryDenyWriteExecute": "import mmap; mmap.mmap(-1, 1, prot=7)",
    "RestrictAddressFamilies": "import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW)",
}


def fact(question: str, find_out: Callable[[], object]) -> bool:
    """Prints the answer, which may be an error. Says whether it was not."""
    print(f"{question}: ", end="")
    try:
        answer = find_out()
    except Exception as error:
        print(f"no: {type(error).__name__}: {error}")
        return False
    print("yes" if answer is None else answer)
    return True


@contextlib.contextmanager
def spawned(factory: Callable[..., object], *args: object, **options: Any) -> Iterator[Any]:
    remote = Remote(options.pop("env", {}), factory, *args, **options)
    try:
        yield remote
    finally:
        remote.kill()


@contextlib.contextmanager
def triton_with_kernel() -> Iterator[Triton]:
    with contextlib.closing(Machine()) as machine, machine.upstream() as triton:
        add_kernel_model(triton)
        yield triton


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def host() -> None:
    fact("driver", lambda: "EMULATED: this is a rehearsal" if REHEARSAL else "the host's own")
    fact("system", lambda: f"{platform.platform()}, {os.cpu_count()} cores, uid {os.geteuid()}")
    query = "--query-gpu=name,uuid,driver_version,compute_mode,memory.used,memory.total"
    fact("nvidia-smi", lambda: output_of("nvidia-smi", query, "--format=csv,noheader"))
    fact("kernel module", lambda: Path("/proc/driver/nvidia/version").read_text())
    fact("GPUs", lambda: Driver().devices())
    fact("nvcc compiles the kernel", lambda: compile_kernel().name)
    for name in "numpy", "torch", "cupy":
        fact(name, lambda name=name: importlib.import_module(name).__version__)


def doctor() -> None:
    with triton_with_kernel() as triton, Daemon(triton, http=True) as daemon:
        print(daemon.run("doctor", "--gpu").stdout)
        with spawned(KernelApp, daemon.socket) as app:
            for memory in "cuda", "host":
                fact(f"the kernel is right on a {memory} lease", lambda m=memory: _runs(app, m))


def _runs(app: Any, memory: str) -> None:
    app.add_one(memory)


def _shared(exporter: Any, importer: Any) -> str | None:
    why = why_not_shared(exporter, importer)
    return why and f"no: {why}"


def users() -> None:
    def opens(owner: int, other: int) -> str | None:
        with spawned(Driver, uid=owner) as exporter, spawned(Driver, uid=other) as importer:
            return _shared(exporter, importer)

    own = os.geteuid()
    pairs = (own, own), (own, STRANGER), (STRANGER, own), (STRANGER, STRANGER)
    for owner, other in [*pairs, (STRANGER, OTHER_STRANGER)]:
        fact(f"uid {other} opens memory of uid {owner}", lambda a=owner, b=other: opens(a, b))


def driver_in_namespaces(flags: int) -> Driver:
    """For a `Remote`. Only a child can enter a PID namespace, so the child answers from here on."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(flags):
        raise OSError(ctypes.get_errno(), "this host makes no namespaces")
    if child := os.fork():
        os.waitpid(child, 0)
        os._exit(0)
    return Driver()


def namespaces() -> None:
    def opens(flags: int, *, from_inside: bool) -> str | None:
        with spawned(Driver) as outer, spawned(driver_in_namespaces, flags) as inner:
            return _shared(outer, inner) if from_inside else _shared(inner, outer)

    for kind, flags in ("PID", CLONE_NEWPID), ("IPC", CLONE_NEWIPC):
        for inside, where in (True, "opens inside"), (False, "opens from outside"):
            question = f"a handle {where} another {kind} namespace"
            fact(question, lambda f=flags, i=inside: opens(f, from_inside=i))


class RetryingDriver(Driver):
    def retry_with(self, visible: str) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
        self.call("cuInit", 0)


def restart_driver() -> None:
    """The daemon asks again at each lease, in case it started before the driver did."""
    with spawned(RetryingDriver, initialize=False, env={"CUDA_VISIBLE_DEVICES": ""}) as driver:
        fact("cuInit works with no GPU visible", lambda: driver.call("cuInit", 0))
        fact("cuInit works after that, once a GPU is", lambda: driver.retry_with("0"))


def sandboxed() -> None:
    def leases(triton: Triton, settings: str) -> None:
        wrapper = [sys.executable, "-m", sandbox.__name__, settings]
        with Daemon(triton, wrapper=wrapper) as daemon, spawned(KernelApp, daemon.socket) as app:
            app.add_one("cuda")

    def is_refused(setting: str, code: str) -> bool:
        command = [sys.executable, "-m", sandbox.__name__, setting, sys.executable, "-c", code]
        return "[Errno" in subprocess.run(command, capture_output=True, text=True).stderr

    controls = (is_refused(setting, code) for setting, code in FORBIDDEN.items())
    fact("each filter refuses what it should", lambda: all(controls))
    with triton_with_kernel() as triton:
        together = ",".join(sandbox.SETTINGS)
        if not fact("GPU leases work under the unit's filters", lambda: leases(triton, together)):
            for setting in sandbox.SETTINGS:
                fact(f"under {setting}= alone", lambda s=setting: leases(triton, s))


def kill_daemon() -> None:
    """CUDA leaves undefined what happens to memory whose exporter dies."""
    count, launches = (1 << 20, 300) if REHEARSAL else (32 << 20, 20_000)
    with triton_with_kernel() as triton, Daemon(triton, http=True) as daemon:
        triton.load("identity_fp32")
        values = {"inputs": [{"name": "INPUT0", "datatype": "FP32", "shape": [1], "data": [1]}]}

        def answer(model: str) -> object:
            return triton.call(f"models/{model}/infer", values)["outputs"][0]["data"]

        def sent() -> int:
            counters = daemon.status()["counters"]
            return sum(int(counters.get(f"{route}_requests", 0)) for route in ("http", "grpc"))

        with spawned(KernelApp, daemon.socket) as app:
            app.begin_long_request(count, launches)
            wait_until(sent, "the request to reach Triton")
            pins = sum(int(lease.get("pins", 0)) for lease in daemon.status()["leases"])
            daemon.kill()
            fact("a request was in flight when the daemon was killed", lambda: pins > 0)
            fact("the GPU model adds one to [1]", lambda: answer("add_one"))
            fact("a CPU model returns [1]", lambda: answer("identity_fp32"))
            fact("Triton lives", lambda: triton.running)
            daemon.start()
            fact("the same client runs on a new GPU lease", lambda: _runs(app, "cuda"))
        print("Triton's log ends:", *triton.log().splitlines()[-5:], sep="\n  ")


PROBES = {
    "host": host,
    "doctor": doctor,
    "users": users,
    "namespaces": namespaces,
    "restart-driver": restart_driver,
    "sandbox": sandboxed,
    "kill-daemon": kill_daemon,
}

if __name__ == "__main__":
    # By its own name, so that other processes can find what is defined here.
    importlib.import_module(__spec__.name).PROBES[sys.argv[1]]()
