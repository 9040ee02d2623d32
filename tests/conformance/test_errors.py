"""A refusal names its cause, and quotes what the caller gave."""

import re

import numpy as np
import pytest

from conformance.checks import assert_echoes, cancel
from conformance.driver import Failure, refused
from conformance.tensors import four, ints
from conformance.test_promises import stopped
from support.repository import identity_config

ONE_SECOND = {"timeout_ms": 1000}


def assert_quote_one_second(calls, language):
    """A Go caller gives a context, which has a deadline and no duration."""
    given = "context's deadline" if language == "go" else r"(?<![\d.])1s\b"
    for name, call in calls.items():
        with pytest.raises(Failure) as caught:
            call.reply()
        assert caught.value.reason == "TIMEOUT", (name, caught.value)
        assert re.search(given, caught.value.message), (name, caught.value)


def test_an_error_quotes_the_callers_shape(client, triton):
    config = identity_config("FP32", [-1, 57], max_batch_size=4)
    model = client.model(triton.add_model("poses", config))
    assert_echoes(model.infer, {"INPUT0": np.ones((4, 30, 57), np.float32)})
    for shape in ([5, 30, 57], [5, 2, 57], [4, 30, 58], [30, 57]):
        with refused("TENSOR_MISMATCH", "INPUT0", str(shape), outcome="NOT_RUN"):
            model.infer({"INPUT0": np.ones(shape, np.float32)})


def test_a_timeout_that_the_daemon_notices_is_quoted(language, load, triton):
    slow, matrix, sums = load("slow"), load("matrix"), load("running_sums")
    lease, busy, gate = slow.make("lease"), slow.make("lease"), triton.gate()
    cancel(busy, gate)
    large = {"INPUT0": np.ones((50, 50), np.float32)}
    options = ONE_SECOND | {"parameters": gate.parameters}
    calls = {
        "inline": slow.start("infer", inputs=four(1), options=options),
        "large": matrix.start("infer", inputs=large, options=options),
        "leased": lease.start("run", options=options),
        "behind an abandoned request": busy.start("run", options=options),
        "step": sums.make("sequence").start("step", inputs={"INPUT0": ints(1)}, options=options),
    }
    assert_quote_one_second(calls, language)


def test_a_timeout_that_the_library_notices_is_quoted(language, load, daemon):
    model, large = load("echo"), {"INPUT0": np.ones(2500, np.int32)}
    lease = model.make("lease", shapes={"INPUT0": [4]})
    with stopped(daemon):
        calls = {
            "inline": model.start("infer", inputs=four(1), options=ONE_SECOND),
            "large": model.start("infer", inputs=large, options=ONE_SECOND),
            "leased": lease.start("run", options=ONE_SECOND),
        }
        assert_quote_one_second(calls, language)


def test_a_missing_input_and_an_unknown_output_are_named(load, triton):
    model, row = load("simple"), np.ones((1, 16), np.int32)
    with refused("TENSOR_MISMATCH", "INPUT1", "missing", outcome="NOT_RUN"):
        model.infer({"INPUT0": row})
    with refused("TENSOR_UNKNOWN", "SUM", "OUTPUT0", outcome="NOT_RUN"):
        model.infer({"INPUT0": row, "INPUT1": row}, outputs=["SUM"])
    assert triton.journal("simple") == []


def test_a_layout_needs_a_shape_for_each_open_input(load):
    model = load("image_sum")
    with refused("TENSOR_MISMATCH", "IMAGES"):
        model.make("lease")
    with refused("TENSOR_UNKNOWN", "'images'", "'IMAGES'"):
        model.make("lease", shapes={"images": [1, 8, 8, 3]})


def test_a_bound_that_is_too_small_names_its_output(load):
    lease = load("detector").make("lease", shapes={"BOXES": [100, 4]})
    with refused("OUTPUT_TOO_SMALL", "BOXES", outcome="RAN"):
        lease.run({"COUNT": ints(101)})
    assert lease.run({"COUNT": ints(100)})["BOXES"].shape == (100, 4)


def test_a_bad_header_is_refused(load):
    model = load("echo")
    for name, value in [("x-tenant", "blue\r\nx-admin: yes"), ("Content-Length", "0")]:
        with refused("INVALID_REQUEST", "header", outcome="NOT_RUN"):
            model.infer(four(1), headers={name: value})
    assert_echoes(model.infer, four(2))
