"""Runs the GPU tests on this host's GPUs, or packs them for a host that has some."""

import argparse
import os
import sys
from pathlib import Path

from cuda.bundle.pack import make_bundle
from cuda.harness.driver import CudaError, Driver
from cuda.harness.remote import Remote
from support import ROOT


def list_gpus():
    try:
        driver = Remote({}, Driver)
    except (OSError, CudaError) as error:
        sys.exit(
            f"test-gpu: no usable GPU: {error}\n"
            "./dev test runs these tests on the emulated driver, and "
            "./dev test-gpu --bundle DIR packs them for another host."
        )
    devices = driver.devices()
    driver.kill()
    return devices


def main():
    parser = argparse.ArgumentParser(
        prog="./dev test-gpu",
        description=__doc__,
        epilog="Other flags go to pytest.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--bundle",
        type=Path,
        metavar="DIR",
        help="run nothing, but write a bundle for a host with no network",
    )
    options, pytest_flags = parser.parse_known_args()

    if options.bundle:
        try:
            size = make_bundle(options.bundle)
        except OSError as error:
            sys.exit(f"test-gpu: cannot make the bundle: {error}")
        folder = options.bundle.absolute()
        print(f"{folder} holds {size >> 20} MiB. Copy it to a host with a GPU and start its `run`.")
        return

    print(f"Testing on {', '.join(list_gpus())}", flush=True)
    os.environ.update(TENSORLEASE_TEST_CUDA="hardware")
    os.chdir(ROOT)
    pytest = [sys.executable, "-m", "pytest", "-o", "testpaths=tests/cuda", *pytest_flags]
    os.execv(sys.executable, pytest)


if __name__ == "__main__":
    main()
