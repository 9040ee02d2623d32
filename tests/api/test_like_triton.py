"""What works against Triton alone works through the daemon, at the same concurrency.

Where a test takes `way`, its run on "triton" has no daemon and shows what Triton does.
"""

import contextlib
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import numpy as np
import pytest

import tensorlease
from api.client import refused
from api.routes import both_ports
from api.tensors import assert_same
from contract.direct import Direct, Region
from differential import configs, traffic
from differential.calls import Failure, one_number, round_robin, steps
from differential.configs import Model, Tensor
from differential.native_api import NativeApi
from differential.triton_api import TritonApi
from support import DEADLINE, wait_until
from support.repository import identity_config

unary_and_stream = pytest.mark.parametrize("on_stream", [False, True], ids=["unary", "stream"])
through_the_daemon = pytest.mark.parametrize("way", ["triton_api", "native"])
with_tritons_api = pytest.mark.parametrize("way", ["triton", "triton_api"])
# Each load of a Python model costs half a second, so tests share these.
LIMITED = Model("limited", "identity.py", configs.queue_policy("max_queue_size: 5"), 1)
WIDE = Model("wide", "batches.py", f"dynamic_batching {{ {configs.full_batches(512)} }}", 512)
MOST_ABANDONED = 32

names = (f"like_triton_{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def triton(large_pool_triton):
    return large_pool_triton


@pytest.fixture
def route():
    return "lane-http"


@pytest.fixture(params=["triton", "triton_api", "native"])
def way(request):
    return request.param


@pytest.fixture
def address(way, triton, daemon):
    return triton.grpc_address if way == "triton" else daemon.target


@pytest.fixture
def api(way, address, daemon, triton):
    with contextlib.closing(
        NativeApi(daemon.socket) if way == "native" else TritonApi(address)
    ) as opened:
        yield opened
        triton.open_gates()


@pytest.fixture
def run(triton, api):
    return traffic.Run(triton, api)


def load(triton, model, *, in_ensemble=False):
    """Returns the name to send requests to."""
    for it in [model, configs.ensemble_over(model)][: 1 + in_ensemble]:
        if not triton.is_loaded(it.name):
            triton.add_model(it.name, it.text())
    return it.name


def numbers(calls):
    return [call.numbers() for call in calls]


def one_by_one(api, requests):
    return [api.send([request])[0].numbers() for request in requests]


@unary_and_stream
def test_a_model_that_answers_from_its_own_threads_gets_16_at_once(api, triton, on_stream):
    triton.load("own_threads")
    with triton.gate("own_threads") as gate:
        calls = api.send([one_number("own_threads", it) for it in range(16)], stream=on_stream)
        gate.wait_for_arrival(16)
    assert numbers(calls) == [[value] for value in range(16)]


def test_512_requests_to_an_ensemble_make_one_batch(api, triton):
    model = load(triton, WIDE, in_ensemble=True)

    calls = api.send([one_number(model, value, batched=True) for value in range(512)])

    assert numbers(calls) == [[value] for value in range(512)]
    assert [it["width"] for it in triton.journal("wide") if it["event"] == "batch"] == [512]


@pytest.mark.parametrize("in_ensemble", [False, True], ids=["model", "ensemble"])
def test_a_full_queue_refuses_the_rest_of_a_burst(run, triton, in_ensemble):
    request = one_number(load(triton, LIMITED, in_ensemble=in_ensemble), 1, batched=True)

    answers = traffic.overflow(run, [request] * 29, model="limited", room=5).answers

    refusals = [it.text for (it,) in answers if isinstance(it, Failure)]
    assert len(refusals) == 24
    assert all("Exceeds maximum queue size" in text for text in refusals)


def hanging_model(triton):
    """Returns its name, and a function that loads a mended one while the first still hangs.

    The mended one ignores gates, since a request that was sent before the load can still reach it.
    """
    model = Model(next(names), "identity.py")
    mended = replace(model, settings='parameters { key: "mended" value { string_value: "yes" } }')
    return load(triton, model), lambda: triton.add_model(model.name, mended.text())


def test_a_model_that_hangs_answers_once_it_is_mended_and_reloaded(api, triton, gate):
    model, mend = hanging_model(triton)
    # The daemon now has the model's description, so it sends the next ones on at once.
    assert one_by_one(api, [one_number(model, 0)]) == [[0]]
    hung = api.send([one_number(model, 1, parameters=gate.parameters)] * 8)
    gate.wait_for_arrival()

    mend()

    assert one_by_one(api, [one_number(model, 2)]) == [[2]]
    gate.open()
    assert numbers(hung) == [[1]] * 8


def time_out_again_and_again(client, model, gate):
    for _ in range(3 * MOST_ABANDONED):
        with refused("TIMEOUT"):
            client.infer(model, {"INPUT0": [1]}, parameters=gate.parameters, timeout_us=10_000)


def test_requests_that_timed_out_on_a_hung_model_do_not_block_the_mended_one(client, triton, gate):
    model, mend = hanging_model(triton)
    client.hold(gate, model, {"INPUT0": [1]})
    time_out_again_and_again(client, model, gate)

    mend()

    assert_same(client.infer(model, {"INPUT0": [2]})["OUTPUT0"], [2])


def test_a_loop_that_times_out_leaves_few_requests_in_triton(client, triton, gate):
    triton.load("own_threads")
    # Otherwise all could expire while the daemon waits for the description.
    client.call("DescribeModel", model="own_threads")

    time_out_again_and_again(client, "own_threads", gate)

    assert 0 < client.sent_upstream() < MOST_ABANDONED
    gate.open()
    assert_same(client.infer("own_threads", {"INPUT0": [2]})["OUTPUT0"], [2])


def test_200_sequences_take_turns_on_one_stream_with_128_slots(api, triton):
    model = load(triton, Model(next(names), "", configs.sequence_batching("direct {}"), 128))
    values = [range(1000 * it, 1000 * it + 40) for it in range(200)]
    requests = round_robin([steps(model, it[0] + 1, it, batched=True) for it in values])

    calls = api.send(requests, stream=True)

    assert numbers(calls) == [[request.inputs["INPUT0"].item()] for request in requests]


@with_tritons_api
def test_a_small_start_does_not_take_the_slot_of_a_large_one_before_it(api, triton):
    name = next(names)
    triton.add_model(name, identity_config("INT32") + configs.sequence_batching("direct {}"))
    first, second = steps(name, 1, [1, 2]), steps(name, 2, [3, 4])
    first[0] = replace(first[0], inputs={"INPUT0": np.ones(1 << 18, np.int32)})

    # The second sequence is never ended, so it would keep the one slot.
    calls = api.send([first[0], second[0], first[1]], stream=True)

    assert numbers(calls) == [[1], [3], [2]]


def test_8000_open_calls_on_one_lane_are_all_answered(daemon, triton):
    model = load(triton, Model("many", "identity.py", "dynamic_batching {}", 512))
    requests = [one_number(model, value, batched=True) for value in range(8000)]
    with contextlib.closing(NativeApi(daemon.socket)) as api, ThreadPoolExecutor() as pool:
        with triton.gate(model):
            # The daemon may stop reading, so the sender may block until the gate opens.
            sending = pool.submit(api.send, requests)
            wait_until(lambda: sending.done() or in_flight(daemon) >= 4096, "the calls to pile up")
        assert numbers(sending.result(DEADLINE)) == [[value] for value in range(8000)]


def in_flight(daemon):
    return sum(session["in_flight"] for session in daemon.status()["sessions"])


def test_a_decoupled_stateful_model_answers_later_steps_on_its_first_request(api, triton):
    triton.load("answers_on_first")

    calls = api.send(steps("answers_on_first", 5, [1, 2, 3], decoupled=True), stream=True)

    assert numbers(calls) == [[1, 2, 3], [], []]


def test_a_plain_request_to_an_iterative_sequence_gets_every_response(api, triton):
    triton.load("countdown")

    calls = api.send([one_number("countdown", 3, id="plain", decoupled=True)], stream=True)

    assert numbers(calls) == [[3, 2, 1]]


@pytest.mark.parametrize("stateful", [False, True], ids=["stateless", "stateful"])
def test_one_id_serves_a_model_and_an_unrelated_ensemble(api, triton, stateful):
    triton.load("adds_id")
    batcher = configs.sequence_batching("direct {}") if stateful else ""
    ensemble = load(triton, Model(next(names), "", batcher), in_ensemble=True)
    requests = round_robin([steps("adds_id", 77, [1, 2]), steps(ensemble, 77, [10, 20])])

    assert one_by_one(api, requests) == [[1], [10], [1 + 2 + 77], [20]]


@with_tritons_api
def test_two_workers_of_one_user_take_turns_on_a_sequence(api, address, triton):
    triton.load("running_sums")
    first, _, third, _ = steps("running_sums", 77, [1, 2, 3, 4])
    command = [sys.executable, "-m", "api.sequence_worker", address, "running_sums"]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, **pipes) as worker:

        def in_the_worker(line):
            worker.stdin.write(f"{line}\n".encode())
            worker.stdin.flush()
            return worker.stdout.readline().decode().strip()

        assert one_by_one(api, [first]) == [[1]]
        assert in_the_worker("2") == "3"
        assert one_by_one(api, [third]) == [[6]]
        assert in_the_worker("4 end") == "10"


@pytest.mark.parametrize("sequence", [2**63 + 5, 2**64 - 1])
def test_a_sequence_id_may_use_all_64_bits(api, triton, sequence):
    triton.load("adds_id")

    assert one_by_one(api, steps("adds_id", sequence, [1, 2])) == [[1], [3 + sequence % 2**30]]


@pytest.fixture
def misdeclared(daemon, triton):
    """A model that declares the output [1,37] and returns [26,1,37]."""
    declared = [Tensor("INPUT0", "FP32", [26, 1, 37])], [Tensor("OUTPUT0", "FP32", [1, 37])]
    name = load(triton, Model("misdeclared", "", "", 0, *declared))
    with tensorlease.connect(daemon.socket) as client:
        yield client.model(name)


def frames(start):
    return np.arange(start, start + 26 * 37, dtype=np.float32).reshape(26, 1, 37)


def test_an_output_that_breaks_its_declaration_is_returned_by_infer(misdeclared):
    for start in range(3):
        assert_same(misdeclared.infer({"INPUT0": frames(start)})["OUTPUT0"], frames(start))


def test_an_output_that_breaks_its_declaration_is_returned_by_a_lease(misdeclared):
    with misdeclared.lease() as io:
        for start in range(3):
            io["INPUT0"][...] = frames(start)
            assert_same(io.infer()["OUTPUT0"], frames(start))


def registrations(daemon):
    return daemon.status()["counters"]["registrations"]


@through_the_daemon
def test_a_full_queue_inside_an_ensemble_is_no_outage(run, daemon, triton):
    model = load(triton, LIMITED, in_ensemble=True)
    request = one_number(model, 1, batched=True, outputs=["OUTPUT0"], shared_memory=True)
    assert one_by_one(run.api, [request]) == [[1]]
    before = registrations(daemon)

    answers = traffic.overflow(run, [request] * 8, model="limited", room=5).answers

    for (refusal,) in answers[5:]:
        assert "Exceeds maximum queue size" in refusal.text
        assert refusal.code in ("UNAVAILABLE", "OVERLOADED")
    assert one_by_one(run.api, [request]) == [[1]]
    assert registrations(daemon) == before


@both_ports
@through_the_daemon
def test_a_models_own_unavailable_is_no_outage(api, daemon, triton):
    triton.load("own_threads")
    request = one_number("own_threads", 1, outputs=["OUTPUT0"], shared_memory=True)
    failing = replace(request, parameters={"fail": "try later", "fail_code": "UNAVAILABLE"})
    assert one_by_one(api, [request]) == [[1]]
    before = registrations(daemon)

    (failure,) = api.send([failing])[0].result()

    assert failure.text == "try later"
    assert failure.code != "UPSTREAM_UNAVAILABLE"
    assert one_by_one(api, [request]) == [[1]]
    assert registrations(daemon) == before


def test_bad_registrations_are_refused_in_the_words_of_a_current_triton(daemon):
    with (
        contextlib.closing(Direct(daemon.target)) as caller,
        contextlib.closing(Region()) as region,
    ):
        past_the_end = {"key": region.name, "offset": 2 * len(region.memory), "byte_size": 0}
        for fields, words in [
            ({"key": "/", "byte_size": 64}, "invalid shm key"),
            (past_the_end, "invalid args"),
        ]:
            with pytest.raises(grpc.RpcError) as refusal:
                caller.call("SystemSharedMemoryRegister", name="bad", **fields)
            assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert words in refusal.value.details()
