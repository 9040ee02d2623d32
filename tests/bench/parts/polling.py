"""What the daemon's `busy_poll` gains and costs, with one client and with many."""

import functools

from bench.contenders import lease_infer
from bench.crowd import compare_crowds, throughput_table
from bench.findings import Findings
from bench.parts.many_clients import TURNS_AT_ONCE
from bench.rig import Rig, Settings
from bench.workloads import probe

LIMITS = ("0s", "300us")


def run(rig: Rig, settings: Settings) -> Findings:
    sockets = {limit: rig.start_daemon(config={"busy_poll": limit}).socket for limit in LIMITS}
    found = {}
    for clients in sorted({1, settings.clients}):
        field = {
            f"busy_poll: {limit}, {clients} at once": functools.partial(lease_infer, socket)
            for limit, socket in sockets.items()
        }
        seconds = TURNS_AT_ONCE * settings.turn
        found |= compare_crowds(field, probe(64), clients, settings.rounds, seconds)
    return Findings(found, [throughput_table("Polling for replies: io.infer of 64 B", found)])
