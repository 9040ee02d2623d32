"""Times how soon a client has an answer again after Triton was killed and has come back.

The client repeats its request 2 ms after each refusal. Triton opens its ports once its models are
loaded, so the clock starts when its gRPC port was last found closed. It stops at the first answer,
which must be that for the bytes written before the kill.
"""

import concurrent.futures
import socket
import time

import tensorlease
from bench.findings import Findings
from bench.parts.kills import Recovery, recovery_table, summarise
from bench.rig import Rig, Settings
from bench.workloads import SIZES, probe
from support import DEADLINE, Daemon, Triton

BOUND_MS = 1000
FRAME = probe(SIZES["6 MB"])
POLL_SECONDS = 0.002


def run(rig: Rig, settings: Settings) -> Findings:
    found = measure(rig.triton, rig.daemon, settings.restarts)
    title = "Milliseconds from a restarted Triton being ready until"
    row = {"a lease from before has its first answer": found}
    return Findings(found, [recovery_table(title, row)])


def measure(triton: Triton, daemon: Daemon, restarts: int) -> Recovery:
    with (
        tensorlease.connect(daemon.socket) as client,
        client.model(FRAME.model).lease(shapes={"DATA": FRAME.input.shape}) as io,
        concurrent.futures.ThreadPoolExecutor(1) as thread,
    ):
        times = []
        for number in range(restarts):
            value = 1 + number % 255
            io["DATA"].fill(value)
            triton.kill()
            answered = thread.submit(time_first_answer, triton.grpc_address, io, value)
            triton.start()
            times.append(answered.result())
    return summarise(times, BOUND_MS)


def time_first_answer(address: str, io: tensorlease.ModelLease, value: int) -> float:
    """Triton loads its models and then opens its ports, so it is ready no sooner than that."""
    started = last_closed = time.perf_counter()
    is_open = False
    while (now := time.perf_counter()) < started + DEADLINE:
        is_open = is_open or accepts(address)
        if not is_open:
            last_closed = now
        try:
            answer = int(io.infer(timeout=DEADLINE)["SUM"][0])
        except tensorlease.Error as error:
            if error.reason != "UPSTREAM_UNAVAILABLE":
                raise
            time.sleep(POLL_SECONDS)
            continue
        if answer != FRAME.answers[value]:
            raise RuntimeError(f"a lease filled with {value} gave {answer} after a restart")
        return time.perf_counter() - last_closed
    raise RuntimeError("no answer came after Triton's restart")


def accepts(address: str) -> bool:
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0
