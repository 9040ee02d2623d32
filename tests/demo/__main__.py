"""A tour of tensorlease on a real Triton. Every result that it shows is checked."""

import argparse
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

import tensorlease
from demo.signals import exit_on_signals
from demo.victim import FRAME, NAME, victim
from support import Daemon, Triton, wait_until

FRAMES = 100


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def show(text: str) -> None:
    print(textwrap.indent(text.rstrip(), "   "), flush=True)


def show_status(daemon: Daemon) -> None:
    show(f"$ tensorlease status\n{daemon.run('status').stdout}")


def show_regions(daemon: Daemon) -> None:
    show(f"files in /dev/shm: {len(daemon.files())}")
    show(f"regions in Triton: {len(daemon.registrations())}")


def accelerate(triton: Triton, daemon: Daemon) -> None:
    heading("One unchanged tritonclient program, before and after")
    for flags in ([], ["-m", "tensorlease.accel", "--report"]):
        arguments = [*flags, "camera.py", triton.http_address]
        show(f"$ python {' '.join(arguments)}")
        output = subprocess.check_output(
            [sys.executable, *arguments],
            cwd=Path(__file__).parent,
            env=os.environ | {"TENSORLEASE_SOCKET": daemon.socket},
            stderr=subprocess.STDOUT,
            text=True,
        )
        show(output)


def add_and_subtract(daemon: Daemon) -> None:
    heading("Add and subtract in shared memory, with the model `simple`")
    with tensorlease.connect(daemon.socket) as client, client.model("simple").lease() as io:
        io["INPUT0"][:] = np.arange(16)
        io["INPUT1"][:] = 1
        result = io.infer()

        np.testing.assert_array_equal(result["OUTPUT0"], [range(1, 17)])
        np.testing.assert_array_equal(result["OUTPUT1"], [range(-1, 15)])
        for label, row in [
            ("INPUT0", io["INPUT0"]),
            ("INPUT1", io["INPUT1"]),
            ("sum", result["OUTPUT0"]),
            ("difference", result["OUTPUT1"]),
        ]:
            show(f"{label:10}" + "".join(f"{value:3}" for value in row.flat))


def stream_frames(daemon: Daemon) -> None:
    heading(f"Stream {FRAMES} frames of 1080p through one lease")
    with tensorlease.connect(daemon.socket, name="cam-lobby") as client:
        registered_before = client.status().counters.registrations
        with client.model("image_sum").lease(shapes={"IMAGES": FRAME}) as io:
            frame = io["IMAGES"]
            for brightness in range(FRAMES):
                frame.fill(brightness)
                np.testing.assert_equal(io.infer()["SUM"].item(), brightness * frame.size)

            registrations = client.status().counters.registrations - registered_before
            show(f"{FRAMES} right answers: {FRAMES * frame.nbytes / 1e6:.0f} MB, none by socket")
            show(f"registrations with Triton: {registrations}")


def kill_a_client(daemon: Daemon) -> None:
    daemon.wait_until_empty()
    with victim(daemon.socket, holds="lease") as process:
        heading(f"Another process, {NAME}, holds a lease")
        show_status(daemon)
        show_regions(daemon)
        [file] = daemon.files()

        heading(f"kill -9 {process.pid}")
        killed = time.perf_counter()
        process.kill()
        wait_until(lambda: not file.exists(), "the lease's file to go")
        show(f"its lease was gone within {(time.perf_counter() - killed) * 1000:.0f} ms")
    daemon.wait_until_empty()
    show_status(daemon)
    show_regions(daemon)


def main() -> None:
    argparse.ArgumentParser(prog="./dev demo", description=__doc__).parse_args()
    exit_on_signals()
    heading("Start Triton and the daemon")
    with Triton(["simple", "image_sum"]) as triton, Daemon(triton, http=True) as daemon:
        show(f"Triton {daemon.status()['upstream']['version']}, pid {triton.pid}")
        show(f"tensorlease {' '.join(daemon.arguments)}, pid {daemon.pid}")
        accelerate(triton, daemon)
        add_and_subtract(daemon)
        stream_frames(daemon)
        kill_a_client(daemon)
    heading("Stopped the daemon and Triton")


if __name__ == "__main__":
    main()
