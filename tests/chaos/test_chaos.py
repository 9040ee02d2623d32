"""The long runs at a small size, and that their checks can fail."""

import contextlib
import mmap
import os
import re

import pytest

from chaos import flatness
from chaos.footprint import Footprint
from chaos.load import Board, Load
from chaos.models import PLAIN, STATEFUL, WrongAnswer
from demo.program import run_program
from support.repository import identity_config


def test_kills_at_random_instants_give_no_wrong_answer_and_leave_nothing():
    faults = ["--clients=60", "--daemons=5", "--hand-overs=3", "--tritons=2"]
    with run_program("chaos", "chaos", "--seed=1", *faults) as program:
        output = program.finish()

    for done in ["client kills: 60", "daemon kills: 5", "hand-overs: 3", "Triton kills: 2"]:
        assert f"  {done}\n" in output


def test_the_run_of_abandoned_streams_works():
    """It is small, since on an overloaded host each stream has a slight chance to crash Triton."""
    with run_program("chaos", "streams", "--seed=1", "--streams=16") as program:
        output = program.finish()

    assert re.search(r"endless, .*: [1-9]", output)
    assert "streams passed" in output


def test_leases_and_sessions_leave_every_process_flat():
    with run_program("chaos", "flatness", "--leases=1000", "--sessions=200") as program:
        output = program.finish()

    assert "flatness passed" in output


def test_the_load_notices_a_wrong_answer(triton, daemon):
    for name in (PLAIN, STATEFUL):
        triton.add_model(name, identity_config("UINT32"))

    with (
        pytest.raises(WrongAnswer),
        contextlib.closing(Load(daemon.socket, Board(1), 0, 1)) as load,
    ):
        load.attempt_a_round()


def test_leaked_memory_descriptors_and_mappings_are_noticed():
    before = Footprint.of(os.getpid())
    with contextlib.ExitStack() as leaks:
        for _ in range(100):
            leaks.enter_context(open(os.devnull))
            leaks.enter_context(mmap.mmap(-1, 1))
        leaks.enter_context(mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
        grown = flatness.growth(before, Footprint.of(os.getpid()))

    assert [text.split()[0] for text in grown] == ["memory_kib", "descriptors", "mappings"]
