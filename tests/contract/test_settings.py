"""What the daemon makes of a Triton that is too old, or is set up to refuse it."""

from api.client import SECOND_US, refused
from api.tensors import assert_same
from contract.releases import (
    REAL,
    WITHOUT_CLIENT_SHM,
    WITHOUT_FENCE,
    Release,
    on,
    restricting,
)
from support import DEADLINE
from tensorlease.v1 import tensorlease_pb2 as pb


def assert_inline_inference_works(client):
    assert_same(client.infer("echo", {"INPUT0": [7]})["OUTPUT0"], [7])


def assert_no_outage(client, daemon):
    assert client.status().upstream.ready
    assert "is unavailable" not in daemon.log()


@on(WITHOUT_FENCE, Release("2.6.0"))
def test_a_triton_without_a_fence_is_served_with_a_warning(client, daemon, release):
    problem = client.status().upstream.problem
    assert release.version in problem
    assert "2.50" in problem
    assert any("warning" in line and "2.50" in line for line in daemon.log().splitlines())
    assert daemon.run("status").returncode == 1
    client.assert_works()


@on(REAL, Release("2.50.0"), Release("2.100.0dev", ("--allow-client-shm=true",)))
def test_a_triton_with_a_fence_is_no_problem(client, daemon):
    assert not client.status().upstream.problem
    assert daemon.run("status").returncode == 0


@on(WITHOUT_CLIENT_SHM)
def test_shared_memory_that_is_off_is_named_with_its_flag(client, daemon):
    assert "--allow-client-shm=true" in client.status().upstream.problem
    with refused("REGISTRATION_FAILED", "--allow-client-shm=true"):
        client.lease()
    assert_inline_inference_works(client)
    assert_no_outage(client, daemon)
    client.close()
    daemon.wait_until_empty()


@on(*restricting("health"))
def test_a_restricted_health_protocol_is_no_outage(client, daemon):
    client.assert_works()
    for model in "", "echo":
        assert client.call("Ready", model=model, wait_us=int(DEADLINE * SECOND_US) // 2).ready
    assert not client.call("Ready", model="nothing").ready
    assert not client.status().upstream.problem
    assert_no_outage(client, daemon)


@on(*restricting("shared-memory,model-repository"))
def test_restricted_shared_memory_refuses_leases_and_nothing_else(client, daemon):
    assert "restricted" in client.status().upstream.problem
    with refused("REGISTRATION_FAILED", "restricted"):
        client.lease()
    with refused("UPSTREAM_REJECTED", "restricted"):
        client.call("ListModels")
    assert_inline_inference_works(client)
    assert_no_outage(client, daemon)
    client.close()
    daemon.wait_until_empty()


@on(*restricting("inference"))
def test_restricted_inference_is_a_refusal_that_needs_no_fence(client, daemon):
    lease = client.lease()
    with refused("UPSTREAM_REJECTED", "restricted") as error:
        client.infer("echo", **lease.io(1))
    assert (error.outcome, error.settled, error.retryable) == (pb.OUTCOME_NOT_RUN, True, False)
    with refused("UPSTREAM_REJECTED", "restricted"):
        next(client.stream("echo", {"INPUT0": [1]}))
    assert client.lease_status(lease).pins == 0
    assert client.status().counters.registrations == 1
    assert_no_outage(client, daemon)
