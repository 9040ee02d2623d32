"""Makes and ends many leases and sessions, and checks that no process grows."""

import dataclasses
import os

import numpy as np

import tensorlease
from chaos import footprint
from chaos.models import PLAIN, STATEFUL, check_answer, check_every_slot_is_free, question
from support import wait_until

# Allocators and thread pools settle by this much. At full size it is 19 bytes for each cycle.
MEMORY_SLACK_KIB = 2048
MAPPINGS_SLACK = 16
LENGTH = 1024


def cycle_leases(client, cycles):
    """With no pool, each lease is made, registered, mapped and destroyed. Every tenth is used."""
    model = client.model(PLAIN)
    for cycle in range(cycles):
        with client.lease(4 * LENGTH) as lease:
            values = question(cycle, LENGTH)
            lease.write(values)
            if cycle % 10 == 0:
                inputs = {"INPUT0": lease.array(np.uint32, (LENGTH,), 0)}
                check_answer(model.infer(inputs), values)
                del inputs


def cycle_sessions(socket, sessions):
    """Each session ends holding a lease, and every tenth an open sequence too."""
    for session in range(sessions):
        with tensorlease.connect(socket, name=f"session {session}") as client:
            model = client.model(PLAIN if session % 10 else STATEFUL)
            io = model.lease(shapes={"INPUT0": (LENGTH,), "OUTPUT0": (LENGTH,)})
            io["INPUT0"] = values = question(session, LENGTH)
            if session % 10:
                check_answer(io.infer(), values)
            else:
                sequence = model.sequence()
                check_answer(sequence.infer(io), values)


def growth(before, after):
    """What grew by more than it may."""
    slack = {"memory_kib": MEMORY_SLACK_KIB, "mappings": MAPPINGS_SLACK}
    return [
        f"{what} {start} -> {getattr(after, what)}"
        for what, start in dataclasses.asdict(before).items()
        if getattr(after, what) > start + slack.get(what, 0)
    ]


def run(triton, daemon, leases, sessions):
    """Returns the figures of a run that passed."""
    processes = {"client": os.getpid(), "daemon": daemon.pid, "triton": triton.pid}
    with tensorlease.connect(daemon.socket, pool_bytes=0) as client:

        def churn(leases, sessions):
            """Returns how many regions the daemon registered."""
            before = client.status().counters.registrations
            cycle_leases(client, leases)
            cycle_sessions(daemon.socket, sessions)
            check_every_slot_is_free(daemon.socket)
            wait_until(lambda: len(client.status().sessions) == 1, "the other sessions to go")
            wait_until(lambda: not client.leases() and not client.status().leases, "no leases")
            return client.status().counters.registrations - before

        churn(leases=500, sessions=100)  # Warms up.
        baseline = footprint.at_rest(processes)
        registrations = churn(leases, sessions)
        assert registrations >= leases + sessions, f"only {registrations} leases reached Triton"
        final = {
            name: footprint.back_at(baseline[name], name, processes[name]) for name in baseline
        }

    figures = {"lease cycles": leases, "sessions": sessions, "registrations": registrations}
    for name, before in baseline.items():
        assert not (grown := growth(before, final[name])), f"{name} grew: {', '.join(grown)}"
        for what, start in dataclasses.asdict(before).items():
            figures[f"{name}, {what}"] = f"{start} -> {getattr(final[name], what)}"
    return figures
