"""The daemon stops, is killed, or finds another in its place."""

import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from api.client import refused
from api.routes import every_route, lane_only
from api.tensors import assert_same
from support import wait_until
from support.paths import SHM

MODELS = ["slow", "running_sum", "repeat"]


@pytest.fixture
def neighbour(triton):
    """Checks that a region which someone else registered by hand is still there."""
    with tempfile.NamedTemporaryFile(dir=SHM, prefix="neighbour-") as file:
        file.truncate(64)
        name = Path(file.name).name
        triton.call(f"systemsharedmemory/region/{name}/register", {"key": name, "byte_size": 64})
        yield lambda: os.path.exists(file.name) and name in triton.registrations()
        triton.call(f"systemsharedmemory/region/{name}/unregister", {})


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda it: it.name)
def test_a_stop_leaves_nothing_of_ours_and_all_of_others(client, daemon, neighbour, number):
    client.assert_works()
    daemon.send_signal(number)
    with refused("SHUTTING_DOWN"):
        next(client.events)
    wait_until(lambda: not daemon.running)
    daemon.stop()
    assert neighbour()


@every_route
def test_a_stop_lets_requests_finish_and_takes_no_new_ones(client, daemon, gate):
    lease = client.lease()
    call = client.hold(gate, "slow", **lease.io(1))
    daemon.send_signal(signal.SIGTERM)
    with refused("SHUTTING_DOWN"):
        wait_until(lambda: not client.infer("echo", {"INPUT0": [1]}))

    gate.open()
    assert_same(client.finish(call)["OUTPUT0"], [1] * 4)
    wait_until(lambda: not daemon.running)
    daemon.stop()


@lane_only
@pytest.mark.parametrize("daemon_config", [{"shutdown_timeout": "100ms"}])
def test_a_request_that_never_ends_does_not_prevent_a_stop(client, daemon, gate):
    lease = client.lease()
    call = client.hold(gate, "slow", **lease.io(1))
    daemon.send_signal(signal.SIGTERM)
    with refused("SHUTTING_DOWN"):
        call.result()
    assert daemon.wait() == 0
    assert not daemon.files()

    # Triton would not let go of the region then; the next daemon sees to it.
    daemon.start()
    gate.open()
    wait_until(lambda: not daemon.registrations())


@lane_only
@pytest.mark.parametrize("daemon_config", [{"shutdown_timeout": "1s"}])
def test_a_stop_ends_sequences_and_streams(client, daemon, make_daemon, connect, triton):
    step = {"model": "running_sum", "inputs": {"INPUT0": [1]}, "sequence_start": True}
    client.infer(**step, sequence={"id": 1})
    next(client.stream("repeat", {"COUNT": [-1]}))
    daemon.stop()

    wait_until(lambda: triton.journal("repeat")[-1]["event"] == "cancelled")
    result = connect(make_daemon()).infer(**step, sequence={"id": 2}, sequence_end=True)
    assert_same(result["OUTPUT0"], [1])


@lane_only
@pytest.mark.parametrize("daemon_config", [{"shutdown_timeout": "10m"}])
def test_a_stop_waits_for_a_triton_that_is_slow_to_unregister(client, daemon, triton, gate):
    client.lease()
    (name,) = wait_until(daemon.registrations)
    region = {"shared_memory_region": name, "shared_memory_byte_size": 16}
    tensor = {"name": "INPUT0", "datatype": "INT32", "shape": [4], "parameters": region}
    request = {"inputs": [tensor], "parameters": gate.parameters}
    with ThreadPoolExecutor(2) as threads, gate:
        # Triton does not let go of a region that a request uses.
        threads.submit(triton.call, "models/slow/infer", request)
        gate.wait_for_arrival()
        daemon.send_signal(signal.SIGTERM)
        exit_status = threads.submit(daemon.wait)
        assert not wait([exit_status], timeout=5).done
    assert exit_status.result() == 0
    assert not daemon.registrations()


@lane_only
def test_a_stop_needs_no_triton(make_triton, make_daemon, connect):
    triton = make_triton(["echo"])
    daemon = make_daemon(triton, http=True)
    connect(daemon).assert_works()
    triton.kill()
    daemon.stop()


@lane_only
def test_a_start_with_no_saved_state_sweeps_its_own_leftovers_only(make_daemon, connect, neighbour):
    name = f"sweep{os.getpid()}"
    daemon = make_daemon(config={"instance": name})
    others = [make_daemon(config={"instance": name + tail}) for tail in ("2", "-2", "_2")]
    leases = [(client, client.lease()) for client in map(connect, others)]
    forgotten = connect(daemon)
    forgotten.assert_works()
    daemon.kill()
    daemon.state_path.unlink()
    assert len(daemon.files()) == len(daemon.registrations()) == 1

    daemon.start()
    daemon.wait_until_empty()
    with refused("SESSION_UNKNOWN"):
        connect(daemon, session=False).call("Lease", session=forgotten.token, byte_size=1)
    connect(daemon).assert_works()
    assert neighbour()
    for client, lease in leases:
        client.assert_works(lease)
        assert lease.path.exists()
        assert client.status().counters.registrations == 1


@lane_only
@pytest.mark.parametrize("daemon_config", [{"instance": f"taken{os.getpid()}"}])
@pytest.mark.parametrize("same", ["socket", "instance"])
def test_a_second_daemon_is_refused(client, connect, daemon, daemon_config, make_daemon, same):
    lease = client.lease()
    second = make_daemon(config=daemon_config if same == "instance" else None, start=False)
    if same == "socket":
        second.arguments[second.arguments.index(second.socket)] = daemon.socket

    result = second.run(*second.arguments)

    assert result.returncode != 0
    assert "another" in result.stderr
    assert lease.path.exists()
    client.assert_works(lease)
    for framing in "grpc", "lane":
        assert connect(daemon, framing=framing).status().pid == daemon.pid


@lane_only
def test_a_file_in_the_sockets_place_is_left_alone(make_daemon, route):
    daemon = make_daemon(start=False)
    Path(daemon.socket).write_text("precious")
    result = daemon.run(*daemon.arguments)
    assert result.returncode != 0
    assert daemon.socket in result.stderr
    assert Path(daemon.socket).read_text() == "precious"
