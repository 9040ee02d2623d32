"""Across a restart of the daemon, a sequence is resumed or ended, and never left holding a slot."""

import pytest

from api.client import refused
from api.routes import both_framings
from api.sequences import Track, assert_slot_is_free, steps_seen

MODELS = ["running_sum", "running_sums"]
KEYS = [{"id": 7}, {"text_id": "seven é"}, {"handle": 1}, {"id": 8, "shared": True}]


@both_framings
def test_open_sequences_go_on_and_ended_ones_stay_ended(client, daemon, resume, ending):
    for start, key in enumerate(KEYS):
        Track(client, **key).step(100 * start, start=True)
    Track(client, handle=2).step(1, start=True)
    Track(client, handle=2).step(1, end=True)
    held = client.session_status().sequences
    daemon.restart(ending)

    client = resume(client)
    assert client.session_status().sequences == held
    for start, key in enumerate(KEYS):
        track = Track(client, **key)
        assert [track.step(1), track.step(2, end=True)] == [100 * start + 1, 100 * start + 3]
    with refused("SEQUENCE_NOT_STARTED"):
        Track(client, handle=2).step(1)
    assert client.session_status().sequences == 0


def test_no_one_takes_over_the_id_of_a_sequence_that_awaits_its_owner(
    client, daemon, connect, resume
):
    substituted = connect(daemon)
    Track(client, id=7).step(10, start=True)
    Track(substituted, id=7).step(20, start=True)
    daemon.restart()

    assert Track(connect(daemon), id=7).step(30, start=True, end=True) == 30
    assert Track(resume(substituted), id=7).step(1, end=True) == 21
    assert Track(resume(client), id=7).step(1, end=True) == 11


@pytest.mark.parametrize("when", ["between the daemons", "after the adoption"])
def test_the_sequence_of_a_client_that_dies_is_ended(daemon, mortal, connect, triton, when):
    process = mortal("in a sequence")
    daemon.kill()
    if when == "after the adoption":
        daemon.start()
    process.kill()
    process.wait()
    if when == "between the daemons":
        daemon.start()

    assert_slot_is_free(connect(daemon))
    assert steps_seen(triton, "running_sum")[:2] == [(5, True, False), (0, False, True)]


@pytest.mark.parametrize("step", ["first", "later"])
def test_a_step_in_flight_at_the_kill_leaves_no_slot_taken(
    client, daemon, connect, resume, gate, step
):
    track = Track(client, "running_sum")
    if step == "later":
        track.step(1, start=True)
    client.hold(gate, **track.fields(2, start=step == "first"))
    daemon.restart()
    gate.open()

    resume(client).close()
    assert_slot_is_free(connect(daemon))


def test_a_sequence_that_triton_forgot_meanwhile_is_lost(client, daemon, resume, triton):
    step = {"model": "sees_text_id", "inputs": {"INPUT0": [1]}, "sequence": {"text_id": "a"}}
    triton.load("sees_text_id")
    client.infer(**step, sequence_start=True)
    daemon.kill()
    triton.unload("sees_text_id")
    triton.load("sees_text_id")
    daemon.start()

    with refused("SEQUENCE_LOST"):
        resume(client).infer(**step)
