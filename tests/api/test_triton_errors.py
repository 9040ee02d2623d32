"""What Triton and its models refuse, and how that reaches the caller."""

import pytest

from api.client import refused
from api.routes import both_ports, every_route, lane_only
from api.wire import Refusal
from support import wait_until
from support.repository import identity_config
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["slow", "ensemble"]

FOUR = {"INPUT0": [1] * 4}
ROW = {"INPUT0": [[1] * 4]}
SHORT_QUEUE = """
    dynamic_batching {
      default_queue_policy {
        max_queue_size: 2
        default_timeout_microseconds: 3600000000
        allow_timeout_override: true
      }
    }
"""


@every_route
def test_a_models_failure_comes_in_its_own_words(client):
    lease = client.lease()
    words = 'no "luck"\\ today: é\n'
    with refused("MODEL_FAILED", "luck") as error:
        client.infer("slow", **lease.io(1), parameters={"fail": words})
    assert words in error.upstream_message
    assert (error.outcome, error.settled, error.retryable) == (pb.OUTCOME_RAN, True, False)
    client.assert_works(lease)


@every_route
def test_a_failure_with_a_very_long_text_still_arrives(client):
    with refused("MODEL_FAILED", "verbose"):
        client.infer("slow", FOUR, parameters={"fail": "verbose é " * 3000})


@both_ports
def test_a_model_that_fails_in_words_like_tritons_has_still_run_once(client, triton, subtests):
    lease = client.lease()
    for words in (
        "expected 3 but got 2 inputs of the right colour",
        "requested model of car is not in the catalogue",
        "Request for unknown model: 'the one that I call' is not found",
        "Unable to find shared memory region: 'mine'",
    ):
        with subtests.test(words):
            triton.reset()
            with refused("MODEL_FAILED") as error:
                client.infer("slow", **lease.io(1), parameters={"fail": words})
            assert error.outcome == pb.OUTCOME_RAN
            assert len(triton.journal("slow")) == 1


@both_ports
def test_a_step_that_fails_fails_its_ensemble(client, daemon):
    lease = client.lease()
    inputs = [lease.put(f"INPUT{n}", [[n] * 16], 64 * n) for n in (0, 1)]
    with refused("MODEL_FAILED", "bad step") as error:
        client.infer("ensemble", inputs, parameters={"fail": "bad step"})
    assert error.outcome == pb.OUTCOME_RAN
    client.release(lease)
    wait_until(lambda: not daemon.files() and not daemon.registrations())


@every_route
def test_a_model_that_refuses_its_input_says_why(client):
    with refused("UPSTREAM_REJECTED", "too dark") as error:
        client.infer("slow", FOUR, parameters={"fail": "too dark", "fail_code": "INVALID_ARG"})
    assert (error.upstream_message, error.settled) == ("too dark", True)


@lane_only
def test_both_ports_give_the_same_reason_for_every_error_code(make_daemon, connect):
    def answers(client):
        # Not CANCELLED: over gRPC that cannot be told from a call that broke.
        for code in "UNKNOWN", "NOT_FOUND", "UNAVAILABLE", "UNSUPPORTED", "ALREADY_EXISTS":
            with pytest.raises(Refusal) as raised:
                client.infer("slow", FOUR, parameters={"fail": "no", "fail_code": code})
            yield code, raised.value.reason, raised.value.error.outcome

    by_grpc, by_http = (connect(make_daemon(http=http)) for http in (False, True))
    assert list(answers(by_grpc)) == list(answers(by_http))


@both_ports
@pytest.mark.parametrize("daemon_config", [{"models": {"short_queue": {"max_in_flight": 100}}}])
class TestTritonsOwnQueue:
    @pytest.fixture(autouse=True)
    def model(self, triton):
        if not triton.is_loaded("short_queue"):
            config = identity_config("INT32", [4], max_batch_size=1, python=True)
            triton.add_model("short_queue", config + SHORT_QUEUE)

    def test_when_full_it_is_an_overload(self, client, gate):
        client.hold(gate, "short_queue", ROW)
        calls = [client.start_infer("short_queue", ROW, id="cam[3] left") for _ in range(8)]
        wait_until(lambda: client.sent_upstream() == 9 > client.session_status().in_flight)
        gate.open()
        assert_some_were_shed(calls)

    def test_the_queue_timeout_applies_there_too(self, client, gate):
        client.hold(gate, "short_queue", ROW)
        calls = [client.start_infer("short_queue", ROW, queue_timeout_us=1) for _ in range(2)]
        wait_until(lambda: client.sent_upstream() == 3)
        gate.open()
        assert_some_were_shed(calls)


def assert_some_were_shed(calls):
    with refused("OVERLOADED") as error:
        for call in calls:
            call.result()
    assert (error.outcome, error.settled, error.retryable) == (pb.OUTCOME_NOT_RUN, True, True)
    assert error.upstream_message
