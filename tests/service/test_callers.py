"""Status tells what callers experience: how their requests end, and which of them hang."""

import contextlib
import re

import numpy as np
import pytest
import tritonclient.grpc as triton_api
from tritonclient.utils import InferenceServerException

import tensorlease
from api.client import MIB, refused
from service.reloading import reload
from service.traffic import (
    FOUR,
    close_seven_of_nine_streams,
    endings,
    model_status,
    send_wrong_shapes,
    time_out,
    verdict,
)
from support import wait_until
from support.daemon import PATIENTLY
from support.repository import identity_config
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["slow", "repeat"]

both_framings = pytest.mark.parametrize("route", ["lane-http", "grpc-http"])


@both_framings
def test_each_request_is_counted_once_by_how_it_ended(make_daemon, connect, gate):
    # Over HTTP no release of Triton learns of the cancellation, so the request stays in flight.
    config = {"models": {"slow": {"max_in_flight": 1, "max_queued": 0}}}
    daemon = make_daemon(http=True, config=config)
    client = connect(daemon, "cam")
    client.infer("slow", FOUR)
    send_wrong_shapes(client, 2)
    with refused("INVALID_REQUEST"):
        client.infer("slow", FOUR, parameters={"sequence_id": 1})
    with refused("MODEL_FAILED"):
        client.infer("slow", FOUR, parameters={"fail": "on purpose"})
    held = client.hold(gate, "slow", FOUR)
    with refused("OVERLOADED"):
        client.infer("slow", FOUR)
    held.cancel()
    wait_until(lambda: client.session_status().traffic.total.cancelled, "the cancellation")
    assert model_status(client, "slow").traffic.in_flight == 1
    gate.open()
    wait_until(lambda: not client.session_status().in_flight, "the late reply")
    gate.close()
    time_out(client, gate, 1)
    gate.open()
    wait_until(lambda: not client.session_status().in_flight, "the late reply")

    once_each = ["answered", "model_failed", "shed", "cancelled", "timed_out"]
    expected = dict.fromkeys(once_each, 1) | {"refused": 3}
    assert endings(model_status(client, "slow").traffic) == expected
    assert endings(client.session_status().traffic) == expected
    assert [model.name for model in client.status().models] == ["slow"]


@both_framings
def test_a_request_too_large_to_read_is_counted(daemon, connect):
    client = connect(daemon)
    with refused("LIMIT_EXCEEDED"):
        client.infer("echo", {"INPUT0": np.zeros(16 * MIB, np.int32)})
    assert endings(model_status(connect(daemon), "").traffic) == {"refused": 1}


def test_requests_that_lose_triton_are_counted(make_triton, make_daemon, connect):
    triton = make_triton(["slow"])
    client = connect(make_daemon(triton))
    held = client.hold(triton.gate(), "slow", FOUR)
    triton.kill()
    with refused("UPSTREAM_UNAVAILABLE"):
        held.result()
    with refused("UPSTREAM_UNAVAILABLE"):
        client.infer("slow", FOUR)
    assert endings(model_status(client, "slow").traffic) == {"upstream_lost": 2}


def test_requests_in_tritons_own_api_are_counted(daemon, connect):
    def tensor(size):
        described = triton_api.InferInput("INPUT0", [size], "INT32")
        return described.set_data_from_numpy(np.ones(size, np.int32))

    with triton_api.InferenceServerClient(daemon.target) as program:
        program.infer("slow", [tensor(4)])
        for model, wrong in [
            ("slow", tensor(3)),
            ("slow", tensor(4).set_shared_memory("never-registered", 16)),
            ("absent", tensor(4)),
        ]:
            with pytest.raises(InferenceServerException):
                program.infer(model, [wrong])
    status = connect(daemon, session=False).status()
    counted = {model.name: endings(model.traffic) for model in status.models}
    assert counted == {"slow": {"answered": 1, "refused": 2}, "": {"refused": 1}}


def test_timeouts_degrade_it_until_they_stop(daemon, connect, gate):
    cam, dock, bystander = (connect(daemon, name) for name in ("cam", "dock", "bystander"))
    bystander.assert_works()
    cam.infer("slow", FOUR)
    time_out(cam, gate, 3)
    time_out(dock, gate, 2)

    assert re.fullmatch(
        r"DEGRADED  model 'slow' is failing for #\d+ cam, #\d+ dock: the last 5 requests failed, "
        r"the latest with TIMEOUT \(the timeout of 50ms passed\)\. Give the model more .*",
        verdict(daemon),
    )
    screen = daemon.run("status", PATIENTLY).stdout
    assert re.search(r"\nslow +6 +5 +[\d.]+/s .* FAILING 5 timed out\n", screen)
    assert re.search(r"\n#\d+ cam .*/s +3 .* FAILING \S+ ago: the timeout of 50ms passed\n", screen)
    assert re.search(r"warning: request to model 'slow' from .*'cam'.*: timed out", daemon.log())
    assert "FAIL  requests      model 'slow' is failing" in daemon.run("doctor").stdout
    assert daemon.run("health", "--ready", PATIENTLY).returncode == 0

    gate.open()
    cam.infer("slow", FOUR)
    wait_until(lambda: not model_status(cam, "slow").traffic.failing, "the failures to age")
    wait_until(lambda: verdict(daemon).startswith("HEALTHY"), "the verdict to clear")
    wait_until(
        lambda: re.search("more requests? to model 'slow': timed out", daemon.log()), "the sum"
    )


def test_the_python_clients_timeouts_count_as_timeouts(daemon, connect, gate):
    observer = connect(daemon)
    with tensorlease.connect(socket=daemon.socket) as client:
        model = client.model("slow")

        def times_out():
            with contextlib.suppress(tensorlease.Error):
                model.infer(FOUR, parameters=gate.parameters, timeout=0.3)
            status = model_status(observer, "slow")
            return status and status.traffic.total.timed_out >= 3

        wait_until(times_out, "three timeouts")
        assert "TIMEOUT" in verdict(daemon)


def test_a_stream_that_hangs_makes_its_model_stuck(make_daemon, connect, gate):
    daemon = make_daemon(config={})
    client = connect(daemon, "listener")
    stream = client.stream("repeat", {"COUNT": [2]}, parameters={"second_gate": str(gate.path)})
    next(stream)
    gate.wait_for_arrival()
    wait_until(lambda: model_status(client, "repeat").traffic.oldest_ms >= 1000, "it to age")
    assert re.search(r"\nrepeat +0 +0 +0/s +1 \(\w+\) ", daemon.run("status", PATIENTLY).stdout)

    reload(daemon, {"stuck_after": "1s", "models": {"repeat": {"stuck_after": 0}}})
    assert verdict(daemon).startswith("HEALTHY")
    reload(daemon, {"stuck_after": "1h", "models": {"repeat": {"stuck_after": "1s"}}})
    wait_until(lambda: "warning: model 'repeat' is stuck" in daemon.log(), "the warning")
    assert re.match(
        r"DEGRADED  model 'repeat' is stuck for #\d+ listener: Triton has been silent on 1 request "
        r"for \w+\. Read Triton's log, and reload the model",
        verdict(daemon),
    )

    gate.open()
    assert len(list(stream)) == 1
    assert verdict(daemon).startswith("HEALTHY")
    wait_until(lambda: "model 'repeat' is no longer stuck" in daemon.log(), "the all-clear")


def test_a_request_that_was_given_up_is_stuck_until_its_model_answers_another(
    make_daemon, connect, gate
):
    daemon = make_daemon(http=True, config={"stuck_after": "100ms"})
    client = connect(daemon)
    client.hold(gate, "slow", FOUR).cancel()
    wait_until(lambda: client.session_status().traffic.total.cancelled, "the cancellation")
    wait_until(lambda: "'slow' is stuck" in verdict(daemon), "the verdict")
    client.infer("slow", FOUR)
    assert verdict(daemon).startswith("HEALTHY")
    assert model_status(client, "slow").traffic.in_flight == 1


def test_a_long_stream_is_not_stuck_while_it_flows_or_waits_for_its_reader(make_daemon, connect):
    daemon = make_daemon(config={"stuck_after": "1s"})
    reader, observer = connect(daemon), connect(daemon)
    flowing = observer.stream("repeat", {"COUNT": [-1]}, parameters={"gap_us": 200_000})
    request = pb.InferStreamRequest(request=reader.request("repeat", {"COUNT": [40]}))
    unread = reader.wire.start("InferStream", request, window=1)
    next(unread)
    next(flowing)

    def both_are_old_and_neither_is_stuck():
        traffic = model_status(observer, "repeat").traffic
        return traffic.in_flight == 2 and traffic.oldest_ms > 3000 and not traffic.stuck

    wait_until(both_are_old_and_neither_is_stuck)
    flowing.cancel()
    unread.credit(40)
    assert len(list(unread)) == 39


def wait_until_old_and_not_stuck(client, model):
    def is_so():
        status = model_status(client, model)
        return status and status.traffic.oldest_ms > 3000 and not status.traffic.stuck

    wait_until(is_so, "an old request that is not stuck")


def test_a_long_split_request_is_not_stuck_while_its_batches_return(make_daemon, connect, triton):
    model = triton.add_model("by_one", identity_config("INT32", [1], max_batch_size=1, python=True))
    config = {"stuck_after": "1s", "models": {model: {"max_in_flight": 1}}}
    client = connect(make_daemon(config=config))
    rows = {"INPUT0": np.zeros((50_000, 1), np.int32)}
    call = client.start_infer(model, rows, parameters={"delay_ms": 20}, split=True)

    wait_until_old_and_not_stuck(client, model)
    call.cancel()
    wait_until(lambda: not model_status(client, model).traffic.in_flight, "the last batch")


def test_a_stream_that_waits_for_the_next_step_is_not_stuck(make_daemon, connect, triton):
    triton.load("answers_on_first")
    client = connect(make_daemon(config={"stuck_after": "1s"}))

    def step(**flags):
        return client.stream("answers_on_first", {"INPUT0": [1]}, sequence={"id": 1}, **flags)

    first = step(sequence_start=True)
    next(first)
    wait_until_old_and_not_stuck(client, "answers_on_first")
    assert not list(step(sequence_end=True))
    assert len(list(first)) == 1


def test_wrong_shapes_show_with_their_sender(daemon, connect):
    client = connect(daemon, "careless")
    send_wrong_shapes(client, 10)
    line = verdict(daemon)
    assert re.match(r"DEGRADED  model 'slow' is failing for #\d+ careless: the last 10 ", line)
    assert "TENSOR_MISMATCH" in line
    assert "Correct the callers' requests" in line
    (session,) = daemon.status()["sessions"]
    assert "INPUT0" in session["traffic"]["last_failure"]["message"]


def test_a_client_that_always_fails_shows_though_its_model_serves_others(daemon, connect):
    careless, careful = connect(daemon, "careless"), connect(daemon, "careful")
    for _ in range(80):
        careful.infer("echo", FOUR)
    for _ in range(3):
        with refused("TENSOR_UNKNOWN"):
            careless.infer("echo", {"IMPUT0": [1]})
    careful.infer("echo", FOUR)
    assert re.match(r"DEGRADED  model 'echo' is failing for #\d+ careless: ", verdict(daemon))


@both_framings
def test_streams_that_users_close_are_no_failures(daemon, connect):
    client = connect(daemon)
    close_seven_of_nine_streams(client, daemon.triton)
    model = model_status(client, "repeat")
    assert endings(model.traffic) == {"answered": 2, "cancelled": 7}
    assert (model.requests, model.failures) == (9, 0)
    assert verdict(daemon).startswith("HEALTHY")
    assert "warning" not in daemon.log()


@both_framings
def test_a_client_that_dies_reads_differently_from_one_that_leaves(daemon, connect, mortal):
    leaver = connect(daemon, "leaver")
    leaver.lease()
    leaver.close()
    mortal("idle").kill()
    daemon.wait_until_empty()
    status = daemon.status()
    assert sorted(event["text"] for event in status["events"]) == [
        "leaver closed its session: 4 KiB reclaimed",
        "mortal exited without releasing 1 lease: 4 KiB reclaimed",
    ]
    assert status["counters"]["abandoned_sessions"] == 1
