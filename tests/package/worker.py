"""A client that infers on one lease without pause, and checks every answer.

For each line on its standard input it writes one of JSON that says how it has fared.
"""

import json
import os
import select
import sys

import tensorlease

ELEMENTS = 1024


def main():
    with tensorlease.connect(name="worker", wait=60, reconnect_wait=60) as client:
        idle = client.lease(ELEMENTS)
        keepsake = idle.array()
        keepsake[:] = 7
        shapes = {"INPUT0": [ELEMENTS], "OUTPUT0": [ELEMENTS]}
        io = client.model("identity_int32", wait=60).lease(shapes=shapes)
        answers, errors = 0, []
        while True:
            try:
                io["INPUT0"][:] = answers
                assert (io.infer()["OUTPUT0"] == answers).all()
                answers += 1
            except tensorlease.Error as error:
                errors.append(str(error))
            if select.select([sys.stdin], [], [], 0.005)[0]:
                if not sys.stdin.readline():
                    return
                assert (keepsake == 7).all()
                paths = [path for path in (idle.path, io.leases[0].path) if os.path.exists(path)]
                print(
                    json.dumps({"answers": answers, "errors": errors, "leases": paths}), flush=True
                )


if __name__ == "__main__":
    main()
