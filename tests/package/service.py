"""Triton, the daemon and a worker on a booted machine."""

import contextlib

from package.load import Load
from support import ROOT, wait_until
from support.paths import TRITON_ENVIRONMENT

SOCKET = "/run/tensorlease/tensorlease.sock"
MOUNTS = {"/opt/triton": TRITON_ENVIRONMENT, "/opt/tests": ROOT / "tests/package"}


def start_triton(machine, unit, port, user="triton"):
    server = next(TRITON_ENVIRONMENT.glob("lib/*/site-packages/pytriton/tritonserver/bin/*"))
    machine.run(
        f"systemd-run --collect --unit={unit} --uid={user} --property=KillSignal=SIGKILL "
        f"/opt/triton/{server.relative_to(TRITON_ENVIRONMENT)} --model-repository=/mnt/models "
        "--model-control-mode=explicit --load-model=identity_int32 --allow-metrics=false "
        f"--http-port={port - 1} --grpc-port={port}"
    )


@contextlib.contextmanager
def worker(machine, python, unit="cam-lobby"):
    """Runs worker.py as a service of the ordinary user `cam`."""
    command = machine.command(
        f"systemd-run --quiet --pipe --collect --unit={unit} --uid=cam "
        f"-E OPENBLAS_NUM_THREADS=1 {python} /opt/tests/worker.py"
    )
    with contextlib.closing(Load(command)) as load:
        try:
            yield load
        finally:
            machine.attempt(f"systemctl stop {unit}")


def wait_for_health(machine, socket=SOCKET):
    wait_until(lambda: machine.succeeds(f"tensorlease health --socket {socket}"), "the daemon")


def daemon_pid(machine, unit="tensorlease"):
    return int(machine.show(unit, "MainPID"))
