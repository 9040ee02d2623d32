"""The program in the container `app`. It infers on one lease, and checks every answer.

Like a careless program, it takes the library's defaults and does not wait for the daemon. It keeps
a report in /reports, which outlasts it.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import tensorlease

ELEMENTS = 16384


def report_name(pid="self"):
    """The same for a process wherever it is seen from, and for no other."""
    started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{os.stat(f'/proc/{pid}/ns/mnt').st_ino}-{started}.json"


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    path = Path("/reports", report_name())
    random = np.random.default_rng()
    with tensorlease.connect(name="app") as client:
        idle = client.lease(ELEMENTS)
        kept = random.integers(1, 256, ELEMENTS, np.uint8)
        idle.array()[:] = kept
        io = client.model("identity").lease(shapes={"INPUT0": [ELEMENTS], "OUTPUT0": [ELEMENTS]})
        leases = [os.path.basename(lease.path) for lease in (idle, *io.leases)]
        report = {"right": 0, "wrong": 0, "errors": [], "leases": leases}
        while True:
            sent = random.integers(2**31, size=ELEMENTS, dtype=np.int32)
            try:
                io["INPUT0"][:] = sent
                answer = io.infer(timeout=20)["OUTPUT0"]
                is_right = (answer == sent).all() and (idle.array() == kept).all()
                report["right" if is_right else "wrong"] += 1
            except tensorlease.Error as error:
                report["errors"].append(str(error.reason))
            path.with_suffix(".new").write_text(json.dumps(report))
            path.with_suffix(".new").rename(path)
            time.sleep(0.05)


if __name__ == "__main__":
    main()
