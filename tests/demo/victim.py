"""A client that takes something and then waits to be killed."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

import tensorlease

NAME = "cam-yard"
FRAME = (1, 1080, 1920, 3)


def hold_lease(client: tensorlease.Client) -> object:
    io = client.model("image_sum").lease(shapes={"IMAGES": FRAME})
    io["IMAGES"].fill(1)
    io.infer()
    return io


def hold_sequence(client: tensorlease.Client) -> object:
    sequence = client.model("running_sum").sequence()
    sequence.infer({"INPUT0": [1000]})
    return sequence


@contextlib.contextmanager
def victim(socket: str, holds: str) -> Iterator[subprocess.Popen[str]]:
    """Starts a client, and yields its process once it holds a "lease" or a "sequence"."""
    with subprocess.Popen(
        [sys.executable, "-m", __name__, socket, holds],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Out of the reach of Ctrl-C, which is its parent's to handle.
    ) as process:
        try:
            if not (process.stdout and process.stdout.readline()):
                raise RuntimeError(f"a client could not take a {holds}")
            yield process
        finally:
            process.kill()
            process.wait()


def main(socket: str, holds: str) -> None:
    with tensorlease.connect(socket, name=NAME) as client:
        _held = {"lease": hold_lease, "sequence": hold_sequence}[holds](client)
        print("holding", flush=True)
        sys.stdin.read()  # Ends if the parent dies.


if __name__ == "__main__":
    main(*sys.argv[1:])
