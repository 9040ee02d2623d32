"""Batches of any size. The daemon does the work, and its own tests go deeper."""

import numpy as np
import pytest

from conformance.checks import assert_echoes, counted
from conformance.driver import Failure, refused
from conformance.tensors import same
from support import wait_until
from support.repository import identity_config

WIDTH = 100
CONFIG = identity_config("INT32", [WIDTH], max_batch_size=8)


@pytest.fixture
def model(client, triton):
    return client.model(triton.add_model("eight_rows", CONFIG))


def rows(count, width=WIDTH):
    return {"INPUT0": np.arange(count * width, dtype=np.int32).reshape(count, width)}


def requests(daemon):
    return counted(daemon, "http_requests", "grpc_requests")


def test_21_rows_go_as_three_requests_at_once(load, daemon, triton):
    model, gate = load("simple_batch"), triton.gate()
    first = rows(21, 16)["INPUT0"]
    options = {"split": True, "parameters": gate.parameters}
    running = model.start("infer", inputs={"INPUT0": first, "INPUT1": first * 3}, options=options)
    wait_until(lambda: requests(daemon) == 3, "all three to be sent before any is answered")
    gate.open()
    result = running.outputs()
    assert same(result["OUTPUT0"], first * 4)
    assert same(result["OUTPUT1"], first * -2)
    assert len(triton.journal("simple_batch")) == 3


def test_any_number_of_rows_come_back_in_order(model):
    for count in (1, 8, 9, 21, 21, 100, 0, 3):
        assert_echoes(lambda inputs: model.infer(inputs, split=True), rows(count))


def test_no_rows_give_empty_outputs_and_triton_is_not_asked(model, daemon):
    assert same(model.infer(rows(0), split=True)["OUTPUT0"], np.zeros((0, WIDTH), np.int32))
    assert requests(daemon) == 0


@pytest.mark.parametrize("pooled", [False, True], ids=["lease", "pool"])
def test_a_lease_made_with_split_takes_any_rows_that_fit(model, pooled):
    layout = {"shapes": {"INPUT0": [21, WIDTH]}, "split": True}
    if pooled:
        lease = model.make("pool", size=1, **layout).make("acquire")
    else:
        lease = model.make("lease", **layout)
    for count in (21, 9, 0, 3, 21):
        assert_echoes(lease.run, rows(count))


def test_one_request_of_a_lease_can_be_split(model):
    lease = model.make("lease", shapes={"INPUT0": [8, WIDTH]})
    assert_echoes(lambda inputs: lease.run(inputs, split=True), rows(8))


def test_the_refusal_of_a_large_batch_names_split(model):
    for count in (9, 21):  # One goes inline, and one in a lease.
        with refused("TENSOR_MISMATCH", f"[{count}, {WIDTH}]", "split", outcome="NOT_RUN"):
            model.infer(rows(count))
    with refused("TENSOR_MISMATCH", "split"):
        model.make("lease", shapes={"INPUT0": [9, WIDTH]})


def test_the_advice_after_reshaping_too_far_can_be_followed(model):
    lease = model.make("lease", shapes={"INPUT0": [8, WIDTH]})
    with pytest.raises(Failure, match=r"(?i)split"):
        lease.call("write", inputs=rows(9))
    assert_echoes(lease.run, rows(8))
    assert_echoes(model.make("lease", shapes={"INPUT0": [9, WIDTH]}, split=True).run, rows(9))


@pytest.mark.parametrize(
    ("name", "setting", "most"),
    [
        ("stateful_rows", "sequence_batching {}", 1),
        ("decoupled_rows", "model_transaction_policy { decoupled: true }", 8),
    ],
    ids=["stateful", "decoupled"],
)
def test_no_advice_names_split_for_a_model_that_refuses_it(client, triton, name, setting, most):
    model = client.model(triton.add_model(name, CONFIG + setting))
    lease = model.make("lease", shapes={"INPUT0": [most, WIDTH]})
    for count in (most + 1, 21):
        with pytest.raises(Failure, match=f"a batch of at most {most}") as caught:
            lease.call("write", inputs=rows(count))
        assert "split" not in caught.value.message.lower()


def test_a_model_whose_rows_are_not_independent_says_why(client, triton):
    model = client.model(triton.add_model("stateful_rows", CONFIG + "sequence_batching {}"))
    with refused("INVALID_REQUEST", "split", "stateful", outcome="NOT_RUN"):
        model.infer(rows(9), split=True)
    with refused("INVALID_REQUEST", "split", "stateful", outcome="NOT_RUN"):
        model.make("lease", shapes={"INPUT0": [1, WIDTH]}).run(split=True)
