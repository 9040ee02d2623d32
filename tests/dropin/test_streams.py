"""Streams and decoupled models, compared with Triton's own answers."""

import numpy as np
import pytest

from api.tensors import assert_same
from dropin.app import fails, message, number, parameters
from dropin.memory import inline, shared
from dropin.transcript import compared
from dropin.watching import wait_for_requests
from support import wait_until
from support.repository import identity_config

MODELS = ["slow", "moody", "repeat", "identity_int32"]
FINAL = "triton_final_response"
ENDS_ON_ERROR = {"triton_grpc_error": "true"}


@pytest.fixture(scope="module")
def triton(large_pool_triton):
    return large_pool_triton


@pytest.fixture
def routes():
    return ["http", "copying"]


def ending_of(triton, request_id):
    """How `repeat` says that a request ended, once it has."""

    def endings():
        journal = triton.journal("repeat")
        return [it["event"] for it in journal if it["id"] == request_id and "sent" in it]

    return wait_until(endings, f"the end of {request_id}")[0]


@compared
def test_an_ordinary_model_answers_each_request(app):
    stream = app.stream()
    for value in range(20):
        stream.send("echo", {"INPUT0": [value]}, request_id=f"r{value % 7}", priority=2)
    assert [number(result) for result in stream.finish()] == list(range(20))


@pytest.fixture
def stream_over_http(app, daemon, triton):
    """Its caller has waited for each answer. The model answers once it has two rows."""
    batcher = (
        "dynamic_batching { preferred_batch_size: 2 max_queue_delay_microseconds: 3600000000 }"
    )
    triton.add_model("pairs", identity_config("INT32", (1,), max_batch_size=2) + batcher)
    stream = app.stream()

    def goes_over_http():
        for value in range(20):
            stream.send("pairs", {"INPUT0": [[value], [-1]]}, request_id=f"r{value}")
            result = stream.take()
            assert result.as_numpy("OUTPUT0").tolist() == [[value], [-1]]
            assert result.get_response().id == f"r{value}"
            assert parameters(result)[FINAL]
        return int(daemon.status()["counters"].get("http_requests", 0))

    wait_until(goes_over_http, "a request to go over HTTP")
    return stream


def test_a_caller_that_has_always_waited_may_still_fill_a_batch(stream_over_http):
    for value in range(10):
        stream_over_http.send("pairs", {"INPUT0": [[value]]})
    answers = [stream_over_http.take().as_numpy("OUTPUT0").item() for _ in range(10)]
    assert answers == list(range(10))


def test_a_caller_that_has_always_waited_may_close_with_requests_open(stream_over_http):
    for value in range(2):
        stream_over_http.send("pairs", {"INPUT0": [[value]]})
    assert [result.as_numpy("OUTPUT0").item() for result in stream_over_http.finish()] == [0, 1]


# Not `compared`: on a loaded machine, Triton 2.51 can take minutes over such a burst on one stream.
def test_a_client_may_be_far_ahead_of_its_replies(app):
    stream = app.stream()
    for value in range(1500):
        stream.send("identity_int32", {"INPUT0": [value]})
    assert [number(result) for result in stream.finish()] == list(range(1500))


@compared
def test_a_stream_without_requests(app):
    assert app.stream().finish() == []


@compared
def test_shared_memory_is_written_before_each_reply(app):
    region, stream = app.region(), app.stream()
    for value in range(10):
        stream.send("echo", **region.io(value))
        assert parameters(stream.take())[FINAL]
        assert region.holds_output(value)
    assert stream.finish() == []


@compared
def test_replies_keep_the_order_of_requests(app, triton):
    stream = app.stream()
    with triton.gate() as gate:
        stream.send("slow", {"INPUT0": [1] * 4}, parameters=gate.parameters, request_id="held")
        stream.send("moody", {"INPUT0": [-1]}, request_id="failing")
        stream.send("moody", {"INPUT0": [3]}, request_id="quick")
        wait_until(lambda: len(triton.journal("moody")) == 2, "the later requests to run")
        assert stream.is_silent()
    held, failing, quick = stream.finish()
    assert (held.get_response().id, quick.get_response().id) == ("held", "quick")
    assert "-1 is negative" in failing.message()


@compared
def test_a_model_gets_a_streams_requests_in_order(app, triton):
    stream = app.stream()
    for value in range(50):
        stream.send("moody", {"INPUT0": [value]})
    stream.finish()
    assert [step["inputs"]["INPUT0"][0] for step in triton.journal("moody")] == list(range(50))


@compared
def test_an_error_is_a_message_and_the_stream_goes_on(app):
    region, stream = app.region(), app.stream()
    for request in (
        message("nothing", {"INPUT0": [1]}),
        message("echo", {"WRONG": [1]}),
        message("echo", {"INPUT0": [1]}, model_version="latest"),
        message("echo", {"INPUT0": [1]}, parameters={"priority": {"int64_param": -1}}),
        message("echo", [shared("INPUT0", [1], "nothing")]),
        message("echo", [shared("INPUT0", [1], region.name, region.file.size)]),
        message("echo", {"INPUT0": [1, 2]}, [region.room("OUTPUT0", 0, 4)]),
        message("moody", {"INPUT0": [-1]}),
        message("repeat", {"WRONG": [1]}),
    ):
        request.id = "mine"
        stream.send_message(request)
        with fails():
            stream.take()
    stream.send("echo", {"INPUT0": [7]})
    assert [number(result) for result in stream.finish()] == [7]


# Not `compared`: a few streams with this header crash Triton 2.51. Until then it answers like this.
@pytest.mark.parametrize(
    ("model", "inputs", "text"),
    [
        ("moody", {"INPUT0": [-1]}, "-1 is negative"),
        ("repeat", {"COUNT": [1], "FAIL_AT": [0]}, "failed at response 0"),
    ],
    ids=["ordinary", "decoupled"],
)
def test_with_triton_grpc_error_a_models_error_ends_the_stream(app, model, inputs, text):
    for _ in range(10):
        stream = app.stream(headers=ENDS_ON_ERROR)
        stream.send("echo", {"INPUT0": [7]})
        assert number(stream.take()) == 7
        stream.send(model, inputs)
        (error,) = stream.finish()
        assert (error.status(), error.message()) == ("StatusCode.INTERNAL", text)


def test_with_triton_grpc_error_a_refused_request_is_still_a_message(app):
    stream = app.stream(headers=ENDS_ON_ERROR)
    stream.send("nothing", {"INPUT0": [1]})
    stream.send("echo", [shared("INPUT0", [1], "nothing")])
    assert [(error.status(), error.message()) for error in stream.finish()] == [
        (None, "Request for unknown model: 'nothing' is not found"),
        (None, "Unable to find shared memory region: 'nothing'"),
    ]


@compared
def test_a_decoupled_model_without_a_final_response(app):
    stream = app.stream()
    stream.send("repeat", {"COUNT": [3]}, request_id="three")
    assert [number(stream.take(), "INDEX") for _ in range(3)] == [0, 1, 2]
    stream.send("repeat", {"COUNT": [0]}, request_id="none")
    assert stream.finish() == []


@compared
def test_a_decoupled_model_with_a_final_response(app):
    stream = app.stream()
    for count in 3, 0:
        stream.send("repeat", {"COUNT": [count]}, enable_empty_final_response=True)
        results = [stream.take() for _ in range(count + 1)]
        assert [parameters(result)[FINAL] for result in results] == [False] * count + [True]
        assert not results[-1].get_response().outputs
    assert stream.finish() == []


@compared
def test_a_decoupled_model_that_fails_half_way(app):
    stream = app.stream()
    stream.send("repeat", {"COUNT": [5], "FAIL_AT": [2]}, enable_empty_final_response=True)
    first, second, error, final = stream.finish()
    assert (number(first, "INDEX"), number(second, "INDEX")) == (0, 1)
    assert "failed at response 2" in error.message()
    assert parameters(final)[FINAL]


@compared
def test_a_decoupled_model_with_shared_memory(app):
    region, stream = app.region(), app.stream()
    outputs = [region.room("INDEX", 64, 4), region.room("PAYLOAD", 128, 100)]
    stream.send("repeat", [region.put("COUNT", [3])], outputs)
    results = stream.finish()
    assert [result.get_response().raw_output_contents for result in results] == [[b"", b""]] * 3
    assert region.holds([2], 64)
    assert region.holds(np.array([2, 2, 2, 2, 0], np.uint8), 128)


@compared
def test_a_held_decoupled_request_does_not_hold_up_the_next(app, triton):
    stream = app.stream()
    with triton.gate() as gate:
        stream.send("repeat", {"COUNT": [1]}, request_id="held", parameters=gate.parameters)
        stream.send("repeat", {"COUNT": [1]}, request_id="quick")
        assert stream.take().get_response().id == "quick"
    assert [result.get_response().id for result in stream.finish()] == ["held"]


@compared
def test_a_long_decoupled_answer_arrives_whole(app):
    stream = app.stream(compression_algorithm="gzip")
    stream.send("repeat", {"COUNT": [100], "SIZE": [20_000]})
    for index, result in enumerate(stream.finish()):
        assert_same(result.as_numpy("PAYLOAD"), np.full(20_000, index, np.uint8))
    assert index == 99


def test_cancelling_a_stream_stops_its_model(app, daemon, triton):
    region, stream = app.region(), app.stream()
    stream.send("repeat", [region.put("COUNT", [-1])], request_id="endless")
    stream.take()
    stream.cancel()
    assert ending_of(triton, "endless") == "cancelled"
    wait_for_requests(daemon, 0)
    app.assert_works(region)


def test_a_streams_deadline_stops_its_model(app, triton):
    seconds, results = 1, []
    # On a busy machine the deadline may pass before the model has begun.
    while not results:
        seconds *= 2
        stream = app.stream(stream_timeout=seconds)
        stream.send("repeat", {"COUNT": [-1]}, request_id=str(seconds))
        *results, error = stream.finish()
        assert error.status() == "StatusCode.DEADLINE_EXCEEDED"
    assert ending_of(triton, str(seconds)) == "cancelled"


def test_a_dead_process_stops_its_model(spawn, daemon, triton):
    worker = spawn(daemon)
    worker.call("start_stream", dict)
    worker.call("async_stream_infer", "repeat", [inline("COUNT", [-1])], request_id="endless")
    wait_until(lambda: triton.journal("repeat"), "the model to start")
    worker.kill()
    assert ending_of(triton, "endless") == "cancelled"
    daemon.wait_until_empty()
