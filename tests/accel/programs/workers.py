"""Infers here and in children. Arguments: Triton's HTTP address, and perhaps "install"."""

import multiprocessing
import subprocess
import sys

import numpy as np
import tritonclient.http as triton


def echo(inputs):
    with triton.InferenceServerClient(sys.argv[1]) as client:
        print(client.infer("identity_uint8", inputs).as_numpy("OUTPUT0").sum(), flush=True)


def ones():
    return [
        triton.InferInput("INPUT0", [100_000], "UINT8").set_data_from_numpy(
            np.ones(100_000, np.uint8)
        )
    ]


if __name__ == "__main__":
    if sys.argv[2:] == ["install"]:
        import tensorlease.accel

        tensorlease.accel.install(report=True)
    echo(ones())
    if sys.argv[2:] != ["alone"]:
        for method in ("fork", "spawn", "forkserver"):
            child = multiprocessing.get_context(method).Process(target=echo, args=(ones(),))
            child.start()
            child.join()
        subprocess.run([sys.executable, __file__, sys.argv[1], "alone"], check=True)
