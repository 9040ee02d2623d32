"""Abandons streams of every speed, and checks that each model stops and that Triton lives."""

import collections
import concurrent.futures
import random
import signal

import tensorlease
from support import wait_until

MODEL = "repeat"
CALLERS = 8
# So that the model's threads leave the daemon and Triton some of the processor.
MOST_RUNNING = 24
ENDLESS = -1
NEVER_PAUSING = "endless, 0.5 ms apart"
# How often each is drawn, its inputs, and its parameters.
KINDS = {
    "an error, then the final flag": (20, {"COUNT": [3], "FAIL_AT": [1]}, {}),
    "5 responses at once": (50, {"COUNT": [5]}, {}),
    "20 responses, 0.5 ms apart": (10, {"COUNT": [20]}, {"gap_us": 500}),
    "500 responses, 0.5 ms apart": (2, {"COUNT": [500]}, {"gap_us": 500}),
    "200 responses, 3 ms apart": (2, {"COUNT": [200]}, {"gap_us": 3000}),
    "endless, 10 ms apart": (12, {"COUNT": [ENDLESS]}, {"gap_us": 10_000}),
    "endless, 5 at once every 50 ms": (4, {"COUNT": [ENDLESS]}, {"gap_us": 50_000, "burst": 5}),
    # It has no moment at which it is safe to cancel, so it is drawn only on request.
    NEVER_PAUSING: (0, {"COUNT": [ENDLESS]}, {"gap_us": 500}),
}


def abandon(model, kind, choices):
    _, inputs, parameters = KINDS[kind]
    timeout = choices.uniform(0.001, 0.02) if choices.random() < 0.25 else None
    try:
        with model.stream(inputs, parameters=parameters, timeout=timeout, id=kind) as stream:
            if "FAIL_AT" in inputs:
                list(stream)
                raise AssertionError("the model's error was lost")
            next(stream)
    except tensorlease.Error as error:
        if error.reason != "TIMEOUT" and (
            error.reason != "MODEL_FAILED" or "FAIL_AT" not in inputs
        ):
            raise


def running(client):
    return sum(session.in_flight for session in client.status().sessions)


def call(socket, seed, count, never_pausing):
    choices, done = random.Random(seed), collections.Counter()
    weights = [weight for weight, _, _ in KINDS.values()]
    kinds = choices.choices(list(KINDS), weights, k=count) + [NEVER_PAUSING] * never_pausing
    choices.shuffle(kinds)
    with tensorlease.connect(socket) as client:
        model = client.model(MODEL)
        for kind in kinds:
            wait_until(lambda: running(client) < MOST_RUNNING, "abandoned streams to stop")
            abandon(model, kind, choices)
            done[kind] += 1
    return done


def run(triton, daemon, streams, never_pausing, seed):
    """Returns the figures of a run that passed."""
    triton.load(MODEL)
    counts = streams // CALLERS, never_pausing // CALLERS
    with concurrent.futures.ThreadPoolExecutor(CALLERS) as threads:
        calls = [
            threads.submit(call, daemon.socket, f"{seed} {caller}", *counts)
            for caller in range(CALLERS)
        ]
        # A Triton that crashes can hang in its signal handler, and its callers with it.
        while concurrent.futures.wait(calls, timeout=1).not_done:
            if ") received." in triton.log()[-4096:]:
                triton.send_signal(signal.SIGKILL)
    begun = sum(entry["event"] == "request" for entry in triton.journal(MODEL))
    assert triton.running, f"Triton ended by itself after {begun} streams: status {triton.wait()}"
    figures = sorted(sum((call.result() for call in calls), collections.Counter()).items())

    def events():
        return collections.Counter(entry["event"] for entry in triton.journal(MODEL))

    wait_until(lambda: 2 * (seen := events())["request"] == seen.total(), "every model to stop")
    daemon.wait_until_empty()
    assert triton.running, f"Triton ended by itself, with status {triton.wait()}"
    cancelled = collections.Counter(
        entry["id"] for entry in triton.journal(MODEL) if entry["event"] == "cancelled"
    )
    return {kind: f"{count}, of which {cancelled[kind]} were cancelled" for kind, count in figures}
