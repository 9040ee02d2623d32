"""The models, most of them of tardy.c, and the check of their answers."""

import contextlib
import shutil

import numpy as np

import tensorlease
from support import BUILD, DEADLINE, Triton

PLAIN = "tardy"
STATEFUL = "tardy_sum"
NARROW = "tardy_narrow"
BRANCHES = "tardy_branches"
DECOUPLED = "repeat"
INSTANCES = 12

CONFIG = f"""
    backend: "tardy"
    input {{ name: "INPUT0" data_type: TYPE_UINT32 dims: [-1] }}
    output {{ name: "OUTPUT0" data_type: TYPE_UINT32 dims: [-1] }}
    instance_group {{ kind: KIND_CPU count: {INSTANCES} }}
"""
# Triton alone would keep an abandoned sequence's slot for an hour.
SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 3600000000 }"
# Its second branch has one instance, so that step is often still queued when the first has failed.
ENSEMBLE = f"""
    platform: "ensemble"
    input {{ name: "FIRST" data_type: TYPE_UINT32 dims: [-1] }}
    input {{ name: "INPUT0" data_type: TYPE_UINT32 dims: [-1] }}
    output {{ name: "OF_FIRST" data_type: TYPE_UINT32 dims: [-1] }}
    output {{ name: "OUTPUT0" data_type: TYPE_UINT32 dims: [-1] }}
    ensemble_scheduling {{
      step {{ model_name: "{NARROW}" model_version: -1
        input_map {{ key: "INPUT0" value: "INPUT0" }}
        output_map {{ key: "OUTPUT0" value: "OUTPUT0" }} }}
      step {{ model_name: "{PLAIN}" model_version: -1
        input_map {{ key: "INPUT0" value: "FIRST" }}
        output_map {{ key: "OUTPUT0" value: "OF_FIRST" }} }}
    }}
"""


class WrongAnswer(AssertionError):
    pass


def make_triton():
    triton = Triton([PLAIN, STATEFUL, BRANCHES])
    triton.repository.write(BRANCHES, ENSEMBLE)
    narrow = CONFIG.replace(f"count: {INSTANCES}", "count: 1")
    for name, config in [(PLAIN, CONFIG), (STATEFUL, CONFIG + SEQUENCES), (NARROW, narrow)]:
        triton.repository.write(name, config)
        shutil.copy(BUILD / "tests/chaos/libtriton_tardy.so", triton.repository.path / name)
    return triton


def question(mark, length, delay=0.0):
    """An input that `mark` tells from all others, and that the model answers after `delay`."""
    values = np.arange(length, dtype=np.uint32) + np.uint32(mark)
    values[0] = delay * 1e6
    return values


def check_answer(result, values, carry=0):
    check_equal(result["OUTPUT0"], ~(values + np.uint32(carry % 2**32)), "an answer")


def check_equal(found, expected, what):
    if np.shape(found) != np.shape(expected):
        raise WrongAnswer(f"{what} has the shape {np.shape(found)}, not {np.shape(expected)}")
    found, expected = np.ravel(found), np.ravel(expected)
    if (wrong := np.flatnonzero(found != expected)).size:
        raise WrongAnswer(f"{what} has {found[wrong]} at {wrong}, not {expected[wrong]}")


def check_every_slot_is_free(socket):
    """Opens as many sequences at once as the model has room for."""
    with tensorlease.connect(socket) as client, contextlib.ExitStack() as stack:
        model = client.model(STATEFUL)
        for slot in range(INSTANCES):
            sequence, values = stack.enter_context(model.sequence()), question(slot, 2)
            try:
                check_answer(sequence.infer({"INPUT0": values}, timeout=DEADLINE), values)
            except TimeoutError:
                client.close()
                raise AssertionError(f"{INSTANCES - slot} sequences were never ended") from None
