"""Large inline tensors reach Triton through the daemon's own shared memory, and no one can tell.

That memory is allocated after a first request and released when idle. So a test repeats its
request, with new random bytes, until it sees those bytes in the daemon's file.
"""

import contextlib
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import grpc
import numpy as np
import pytest
from tritonclient.grpc import InferRequestedOutput

from api.namespaces import SHM_OF, with_own_mounts
from api.tensors import assert_same, encode, strings
from api.users import ALICE, needs_root
from doctor.conftest import wrapped_triton  # noqa: F401
from dropin.app import App, fails, message
from dropin.memory import MIB, inline
from dropin.watching import forget_regions, leases, session_of
from support import DEADLINE, wait_until

MODELS = ["identity_bytes", "matrix", "moody", "branches"]
COUNT = 100_003
BYTES = 4 * COUNT
either_port = pytest.mark.parametrize("http", [False, True], ids=["grpc", "http"])


def identity(backend, output_dims=-1, more=""):
    """Takes INPUT0 and INPUT1 of any length, whatever it declares of OUTPUT0."""
    return f"""
        backend: "{backend}" {'default_model_filename: "identity.py"' * (backend == "python")}
        input {{ name: "INPUT0" data_type: TYPE_INT32 dims: [-1] }}
        input {{ name: "INPUT1" data_type: TYPE_INT32 dims: [-1] }}
        output {{ name: "OUTPUT0" data_type: TYPE_INT32 dims: [{output_dims}] }}
        output {{ name: "OUTPUT1" data_type: TYPE_INT32 dims: [-1] }}
        {more}
    """


@pytest.fixture(scope="module", autouse=True)
def more_models(triton):
    triton.add_model("declared_native", identity("echo", COUNT))
    triton.add_model("declared_python", identity("python", COUNT))
    triton.add_model("large_steps", identity("echo", more="sequence_batching {}"))


@pytest.fixture
def http():
    return True


@pytest.fixture
def daemon(make_daemon, files, http, daemon_config):
    return make_daemon(http=http, config=daemon_config)


@pytest.fixture
def direct(triton):
    with contextlib.closing(App(triton.grpc_address)) as app:
        yield app


def noise(count=COUNT):
    return np.frombuffer(os.urandom(4 * count), np.int32)


def pair(values):
    return {"INPUT0": values, "INPUT1": [7]}


def copies(daemon, values):
    """How often these bytes lie in the daemon's files."""
    found = 0
    for file in daemon.files():
        with contextlib.suppress(FileNotFoundError):
            found += file.read_bytes().count(encode(values))
    return found


def outcome(app, request):
    try:
        return app.stub.ModelInfer(request, timeout=DEADLINE)
    except grpc.RpcError as error:
        return error.code(), error.details()


def outcome_on_stream(app, request):
    replies = list(app.stub.ModelStreamInfer(iter([request]), timeout=DEADLINE))
    assert len(replies) == 1
    return replies[0]


def until_staged(daemon, app, direct, build, *, make=noise, times=1, call=outcome):
    """Gives the answer to a request whose values were staged `times` times: in, and perhaps out."""

    def attempt():
        values = make()
        request = build(values)
        answer = call(app, request)
        is_same = answer == call(direct, request)
        assert is_same, str(answer)[:1000]
        return copies(daemon, values) == times and [answer]

    return wait_until(attempt, "a request to be staged")[0]


def echo(values):
    return message("echo", {"INPUT0": values})


def hold_staged(daemon, app, triton):
    """Gives a closed gate, and the values and the future of a staged request that stands at it."""

    def attempt():
        gate, values = triton.gate(), noise()
        future = app.hold(gate, "declared_python", inputs=pair(values))
        if copies(daemon, values):
            return gate, values, future
        gate.open()
        future.result()
        return None

    return wait_until(attempt, "a request to be staged")


@either_port
@pytest.mark.parametrize("call", [outcome, outcome_on_stream])
def test_answers_are_tritons_own(daemon, app, direct, call):
    def same(build, **options):
        return until_staged(daemon, app, direct, build, call=call, **options)

    extras = {"id": "é 1", "parameters": {"colour": {"string_param": "red"}}}
    same(echo)
    same(echo, make=lambda: noise(3 * COUNT))
    same(lambda values: message("echo", {"INPUT0": values}, **extras))
    same(lambda values: message("declared_native", {"INPUT1": values, "INPUT0": [1, 2]}))
    same(lambda values: message("declared_native", {"INPUT0": noise(70_001), "INPUT1": values}))
    same(
        lambda values: message("identity_bytes", {"INPUT0": values}),
        make=lambda: strings(b"", os.urandom(BYTES), b"\0"),
    )
    classes = [InferRequestedOutput("OUTPUT0", class_count=2)]
    same(lambda values: message("echo", {"INPUT0": values}, classes))
    failing = {"fail": {"string_param": "100% é"}, "fail_code": {"string_param": "NOT_FOUND"}}
    failed = same(lambda values: message("declared_python", pair(values), parameters=failing))
    assert "100% é" in str(getattr(failed, "error_message", failed))


def test_refusals_are_tritons_own(daemon, app, direct):
    short, misnamed, misplaced = (echo(noise()) for _ in range(3))
    short.inputs[0].shape[0] += 1
    misnamed.inputs[0].name = "NOTHING"
    misplaced.inputs[0].parameters["shared_memory_offset"].int64_param = 64
    unsent = message("declared_native", {"INPUT0": noise(), "INPUT1": noise(0)})
    del unsent.raw_input_contents[1]
    for request in short, misnamed, misplaced, unsent, message("nothing", {"INPUT0": noise()}):
        until_staged(daemon, app, direct, echo)
        refusal = outcome(app, request)
        assert isinstance(refusal, tuple)
        assert refusal == outcome(direct, request)


@either_port
@pytest.mark.parametrize("model", ["declared_native", "declared_python"])
def test_an_output_of_declared_size_is_staged_too(daemon, app, direct, model):
    for outputs in None, [InferRequestedOutput("OUTPUT0")]:
        for call in outcome, outcome_on_stream:

            def build(values, outputs=outputs):
                return message(model, pair(values), outputs)

            until_staged(daemon, app, direct, build, times=2, call=call)


@either_port
@pytest.mark.parametrize("call", [outcome, outcome_on_stream])
@pytest.mark.parametrize("model", ["declared_native", "declared_python"])
@pytest.mark.parametrize("count", [3, COUNT + 100])
def test_an_output_that_breaks_its_declaration_still_arrives(
    daemon, app, direct, model, call, count
):
    def build(values):
        return message(model, pair(values))

    until_staged(daemon, app, direct, build, times=2)
    # Both requests still fit the daemon's memory, but the second's output not its place there.
    request = message(model, {"INPUT0": noise(count), "INPUT1": noise(max(1, COUNT - count))})
    is_same = call(app, request) == call(direct, request)
    assert is_same
    until_staged(daemon, app, direct, build, times=1)


def test_a_model_finds_no_earlier_output_in_the_place_of_its_own(daemon, app, direct, triton):
    def build(values):
        return message("declared_python", pair(values))

    until_staged(daemon, app, direct, build, times=2)
    _, values, _ = hold_staged(daemon, app, triton)
    (pinned,) = (lease for lease in leases(daemon) if lease.get("pins"))
    assert Path(pinned["path"]).read_bytes().rstrip(b"\0") == encode(values).rstrip(b"\0")


def test_tensors_in_the_programs_own_region_stay_there(daemon, app):
    region = app.region()

    def attempt():
        values = noise()
        inputs = [region.put("INPUT1", [5, 6]), inline("INPUT0", values)]
        outputs = [region.room("OUTPUT1", 64, 8), InferRequestedOutput("OUTPUT0")]
        assert_same(app.infer("declared_native", inputs, outputs).as_numpy("OUTPUT0"), values)
        assert region.holds([5, 6], 64)
        return copies(daemon, values) == 2

    wait_until(attempt, "a request to be staged")
    assert app.names() == [region.name]


def test_steps_of_a_sequence_and_inputs_of_an_ensemble_are_staged(daemon, app, direct):
    flags = {name: {"bool_param": True} for name in ("sequence_start", "sequence_end")}
    flags["sequence_id"] = {"int64_param": 5}
    until_staged(
        daemon, app, direct, lambda values: message("large_steps", pair(values), parameters=flags)
    )
    until_staged(
        daemon,
        app,
        direct,
        lambda values: message("branches", {"NUMBER": [1], "MATRIX": values}),
        make=lambda: noise().view(np.float32).reshape(1, -1),
    )


def test_requests_at_once_and_on_a_stream_each_get_their_own_answer(daemon, app, direct):
    until_staged(daemon, app, direct, lambda it: message("declared_native", pair(it)), times=2)
    sent = [noise() for _ in range(24)]
    futures = [app.start("declared_native", pair(values)) for values in sent]
    stream = app.stream()
    for values in sent:
        stream.send("declared_native", pair(values))
    for values, future, streamed in zip(sent, futures, stream.finish(), strict=True):
        assert_same(future.result().as_numpy("OUTPUT0"), values)
        assert_same(streamed.as_numpy("OUTPUT0"), values)


def test_a_cancelled_request_keeps_its_memory_until_triton_has_finished(
    daemon, app, direct, triton
):
    gate, values, future = hold_staged(daemon, app, triton)
    future.context.cancel()
    until_staged(daemon, app, direct, echo)
    assert copies(daemon, values) == 1
    gate.open()
    wait_until(lambda: not session_of(daemon).get("in_flight"), "the request to settle")


def test_it_is_charged_to_the_caller_and_released_when_idle(daemon, app, triton):
    gate, _, future = hold_staged(daemon, app, triton)
    assert int(session_of(daemon)["held_bytes"]) >= BYTES
    assert app.names() == []
    gate.open()
    future.result()
    wait_until(lambda: not (leases(daemon) or daemon.files() or daemon.registrations()))
    assert not int(session_of(daemon).get("held_bytes", 0))


@needs_root
def test_its_caller_cannot_open_it_and_takes_it_along_when_killed(daemon, spawn, triton):
    process = spawn(daemon, uid=ALICE)

    def is_staged():
        values = noise()
        process.infer("echo", {"INPUT0": values})
        with contextlib.suppress(FileNotFoundError):
            return copies(daemon, values) and [file.stat() for file in daemon.files()]
        return None

    assert {(file.st_uid, file.st_mode & 0o777) for file in wait_until(is_staged)} == {(0, 0o600)}
    gate = triton.gate()
    process.leave_waiting(gate, "declared_python", inputs=pair(noise()))
    process.kill()
    gate.open()
    daemon.wait_until_empty()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR2])
def test_the_next_daemon_removes_it(daemon, app, direct, number):
    until_staged(daemon, app, direct, echo)
    daemon.restart(number)
    assert not leases(daemon)
    wait_until(lambda: not (daemon.files() or daemon.registrations()))


@either_port
def test_memory_that_is_lost_causes_no_error(daemon, app, direct, triton):
    def truncate():
        for file in daemon.files():
            with contextlib.suppress(FileNotFoundError):
                os.truncate(file, 0)

    def revoke():
        for lease in leases(daemon):
            daemon.run("revoke", "--lease", str(lease["id"]))

    for damage in lambda: forget_regions(triton), truncate, revoke:
        until_staged(daemon, app, direct, echo)
        damage()
    until_staged(daemon, app, direct, echo)


def test_a_request_settles_at_once_when_triton_dies(make_triton, make_daemon, open_app):
    triton = make_triton()
    triton.add_model("declared_python", identity("python", COUNT))
    daemon = make_daemon(triton)
    app = open_app(daemon)
    _, _, future = hold_staged(daemon, app, triton)
    triton.kill()
    with fails("UNAVAILABLE"):
        future.result()
    assert not session_of(daemon).get("in_flight")
    wait_until(lambda: not daemon.files())


def assert_goes_inline(daemon, app):
    for _ in range(5):
        values = noise()
        assert_same(app.infer("echo", {"INPUT0": values}).as_numpy("OUTPUT0"), values)
    status = daemon.status()
    assert not int(status["counters"].get("registrations", 0))
    assert not int(status["memory"][0].get("refused", 0))


@pytest.mark.parametrize(
    "daemon_config",
    [
        {"triton_api": {"stage_tensors": False}},
        {"limits": {"per_session": {"memory": "700KiB"}}},
        {"limits": {"per_user": {"leases": 1}}},
        {"limits": {"total": {"memory": 0}}},
    ],
)
def test_a_setting_or_a_tight_quota_means_inline(daemon, app):
    assert_goes_inline(daemon, app)


def test_a_nearly_full_dev_shm_means_inline(wrapped_triton, make_daemon, open_app):  # noqa: F811
    triton = wrapped_triton(with_own_mounts(SHM_OF.format("64m"), "fallocate -l 63m /dev/shm/full"))
    triton.load("echo")
    beside_it = ["nsenter", f"--target={triton.pid}", "--mount"]
    daemon = make_daemon(triton, wrapper=beside_it)
    app = open_app(daemon)
    assert_goes_inline(daemon, app)

    subprocess.run([*beside_it, "rm", "/dev/shm/full"], check=True)

    def has_memory():
        app.infer("echo", {"INPUT0": noise()})
        return any(lease["registration"] == "ready" for lease in leases(daemon))

    wait_until(has_memory, "staging memory")


@pytest.mark.parametrize("daemon_config", [{"limits": {"per_session": {"memory": "4MiB"}}}])
def test_it_gives_way_to_a_region_that_needs_the_whole_quota(daemon, app, triton):
    gate, values, future = hold_staged(daemon, app, triton)
    with ThreadPoolExecutor(1) as thread:
        region = thread.submit(app.region, size=4 * MIB)
        wait_until(lambda: all(lease["state"] == "draining" for lease in leases(daemon)))
        # Other waits for a quota end after 250 ms.
        assert not wait([region], timeout=0.5).done
        gate.open()
        assert_same(future.result().as_numpy("OUTPUT0"), values)
        app.assert_works(region.result())
    assert [lease["borrowed"] for lease in leases(daemon)] == [True]
