"""With `upstream.copy_fallback`, every client works in front of a Triton that cannot share memory.

The compared programs of test_regions.py and test_streams.py take this route too.
"""

import contextlib

import numpy as np
import pytest

import tensorlease
from api.namespaces import SHM_OF, with_own_mounts
from api.tensors import assert_same, strings
from api.users import ALICE, DAEMON_USER, needs_root
from dropin.app import fails
from dropin.memory import MIB, File
from dropin.watching import wait_for_triton
from python_client.helpers import four, ints, refused, step, time_out
from support import Triton, wait_until

MODELS = ["slow", "detector", "running_sum", "repeat", "identity_bytes"]
COPY = {"upstream": {"copy_fallback": True}}
REASONS = {"own /dev/shm": "/dev/shm", "2.68 without its flag": "--allow-client-shm"}


class DistantTriton(Triton):
    """A real Triton that has a /dev/shm of its own, as in another container or on another host."""

    shares = False

    def _spawn(self, command, env):
        wrapper = [] if self.shares else with_own_mounts(SHM_OF.format("256M"))
        super()._spawn([*wrapper, *command], env)


@pytest.fixture(scope="module")
def distant_triton():
    with DistantTriton(["echo", *MODELS]) as server:
        yield server


@pytest.fixture(params=REASONS)
def cause(request):
    return request.param


@pytest.fixture
def runner(request, cause, triton):
    """The Triton that runs the models."""
    server = request.getfixturevalue("distant_triton") if cause == "own /dev/shm" else triton
    yield server
    server.reset()


@pytest.fixture
def start_daemon(runner, refusing_triton, make_daemon):
    def start(**options):
        if isinstance(runner, DistantTriton):
            return make_daemon(runner, **options)
        return wait_for_triton(make_daemon(refusing_triton.grpc_address, **options))

    return start


@pytest.fixture
def daemon(start_daemon, files):
    return start_daemon(config=COPY)


@pytest.fixture
def client(daemon):
    with tensorlease.connect(daemon.socket) as client:
        yield client


def copying_reason(daemon):
    return daemon.status()["upstream"].get("copying_reason", "")


def copied_bytes(daemon):
    return int(daemon.status()["counters"].get("copied_bytes", 0))


def test_it_is_off_by_default(start_daemon, open_app, cause):
    daemon = start_daemon()
    with tensorlease.connect(daemon.socket) as client:
        with refused("REGISTRATION_FAILED", REASONS[cause], "copy_fallback"):
            client.lease(4096)
    with fails():
        open_app(daemon).region()
    assert not copying_reason(daemon)


def test_status_says_that_it_copies_and_why(client, daemon, cause):
    assert REASONS[cause] in copying_reason(daemon)
    assert "copying" in daemon.run("status").stdout.lower()
    with client.model("slow").lease() as io:
        io["INPUT0"][:] = 7
        assert_same(io.infer()["OUTPUT0"], [7] * 4)
    assert copied_bytes(daemon) == 32


def test_leases_of_any_size(client):
    model = client.model("echo")
    for count in 0, 1, 2 * MIB:
        assert_same(model.infer({"INPUT0": ints(count)})["OUTPUT0"], ints(count))
    with model.lease(shapes={"INPUT0": (1000,), "OUTPUT0": (1000,)}) as io:
        for count in 1000, 10:
            io["INPUT0"] = ints(count, start=count)
            assert_same(io.infer()["OUTPUT0"], ints(count, start=count))


def test_strings(client):
    words = strings(b"", "é".encode(), b"\0" * 300)
    sizes = {"byte_sizes": {"INPUT0": 1024, "OUTPUT0": 1024}, "shapes": {"INPUT0": (3,)}}
    with client.model("identity_bytes").lease(**sizes) as io:
        io["INPUT0"] = words
        assert_same(io.infer()["OUTPUT0"], words)


def test_outputs_of_unknown_size_and_rooms_that_are_too_small(client):
    detector = client.model("detector")
    assert_same(detector.infer({"COUNT": [200_000]})["LABELS"], ints(200_000))
    memory = client.lease(4096)
    everything = memory.array(np.uint8, (4096,))
    everything[:] = 0xFF
    with refused("OUTPUT_TOO_SMALL") as caught:
        detector.infer({"COUNT": [17]}, out={"LABELS": memory.array(np.int32, (16,))})
    assert (caught.value.tensor, caught.value.needed_byte_size) == ("LABELS", 68)
    assert caught.value.outcome == "RAN"
    assert (everything[64:] == 0xFF).all()


def test_sequences_keep_their_order(client):
    model = client.model("running_sum")
    with model.sequence() as sequence, model.lease() as io:
        io["INPUT0"][:] = 5
        first = sequence.submit(io)
        rest = [sequence.submit(step(value)) for value in (1, 2)]
        assert [each.result()["OUTPUT0"].item() for each in (first, *rest)] == [5, 6, 8]
    with model.sequence() as successor:
        assert successor.infer(step(1), end=True)["OUTPUT0"].item() == 1


def test_streams(client):
    count = client.lease(64).array(np.int32, (1,))
    count[:] = 3
    parts = client.model("repeat").stream({"COUNT": count})
    assert [part["INDEX"].item() for part in parts] == [0, 1, 2]


def test_a_late_output_does_not_overwrite_the_next(client, runner):
    with client.model("slow").lease() as io, runner.gate() as gate:
        time_out(io.infer, gate, four(1))
        gate.open()
        result = io.infer(four(2))
        io.settle()
        assert_same(result["OUTPUT0"], [2] * 4)


def test_tritonclients_regions(app, spawn, daemon, files):
    app.assert_works(app.register("mine", files.create(8192), offset=4096))
    worker = spawn(daemon)
    worker.assert_works(worker.register("mine", files.create()))
    worker.kill()
    app.unregister()
    wait_until(lambda: not daemon.status().get("leases"), "the regions to go")


@needs_root
@pytest.mark.parametrize("cause", ["2.68 without its flag"])
def test_a_daemon_that_cannot_read_a_file_says_so(start_daemon, spawn, files):
    alice = spawn(start_daemon(config=COPY, uid=DAEMON_USER), uid=ALICE)
    alice.assert_works(alice.register("open", files.create(uid=ALICE, mode=0o666)))
    with fails("PERMISSION_DENIED", "copy"):
        alice.assert_works(alice.register("private", files.create(uid=ALICE, mode=0o600)))


@pytest.mark.parametrize("cause", ["own /dev/shm"])
def test_a_refused_key_that_reads_like_an_outage_is_none(start_daemon, open_app):
    daemon = start_daemon()
    app = open_app(daemon)
    file = File(app.files.name().path.with_suffix(".GOAWAY")).create()
    with fails("INTERNAL", "Unable to open", file.key):
        app.register("mine", file)
    assert daemon.status()["upstream"]["ready"]
    assert "is unavailable" not in daemon.log()


def test_nothing_is_copied_for_a_triton_that_can_share(make_daemon, open_app):
    daemon = make_daemon(config=COPY)
    app = open_app(daemon)
    app.assert_works(app.region())
    assert (copying_reason(daemon), copied_bytes(daemon)) == ("", 0)


def test_the_same_memory_is_copied_or_shared_as_triton_allows(make_daemon, open_app):
    with contextlib.ExitStack() as stack:
        triton = stack.enter_context(DistantTriton(["echo"]))
        daemon = make_daemon(triton, config=COPY)
        stack.callback(daemon.stop)
        app = open_app(daemon)
        region = app.region()
        client = stack.enter_context(tensorlease.connect(daemon.socket))
        io = client.model("echo").lease(shapes={"INPUT0": (4,), "OUTPUT0": (4,)})

        for turn, shares in enumerate([False, True, False]):
            if shares != triton.shares:
                triton.shares = shares
                triton.restart()
                wait_until(lambda: bool(copying_reason(daemon)) != triton.shares, "the change")
                daemon.wait_for_upstream()
            before = copied_bytes(daemon)
            app.assert_works(region)
            assert_same(io.infer(four(turn))["OUTPUT0"], [turn] * 4)
            assert copied_bytes(daemon) - before == (0 if shares else 64)
            assert len(daemon.registrations()) == (2 if shares else 0)
