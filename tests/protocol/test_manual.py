"""The examples in docs/protocol.md do what it says."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess

from conformance.languages import give_up
from support import DEADLINE, ROOT
from support.paths import CACHE


def blocks(kind):
    text = (ROOT / "docs/protocol.md").read_text()
    return "".join(re.findall(rf"^```{kind}\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def test_the_walk_through_prints_what_it_shows(daemon, triton, tmp_path):
    path = f"{CACHE / 'grpcurl/bin'}:{os.environ['PATH']}"
    if not shutil.which("grpcurl", path=path):
        give_up("the walk-through needs grpcurl")
    triton.load("simple")
    with subprocess.Popen(
        ["bash", "-euc", blocks("sh")],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "TENSORLEASE_SOCKET": daemon.socket},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            printed, _ = shell.communicate(timeout=2 * DEADLINE)
        except subprocess.TimeoutExpired:
            os.killpg(shell.pid, signal.SIGKILL)
            raise
    assert (printed, shell.returncode) == (blocks("text"), 0)
    daemon.wait_until_empty()


def test_the_lane_answers_with_the_bytes_that_it_shows(daemon):
    def frames(direction):
        lines = re.findall(rf"^{direction}((?: [0-9a-f]{{2}})+)", blocks("hexdump"), re.MULTILINE)
        assert lines
        return bytes.fromhex("".join(lines))

    with socket.socket(socket.AF_UNIX) as lane:
        lane.settimeout(DEADLINE)
        lane.connect(daemon.lane)
        lane.sendall(frames(">"))
        with contextlib.closing(lane.makefile("rb")) as replies:
            assert replies.read(len(frames("<"))) == frames("<")
