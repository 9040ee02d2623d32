"""Quotas and revoking, for GPU leases."""

import pytest

from cuda.harness.client import AUTO, BLOCK, HOST, MIB, Refused, side_by_side, span
from support import wait_until


@pytest.mark.parametrize("scope", ["total", "per_user", "per_session"])
def test_gpu_memory_is_limited_over_all_gpus_and_apart_from_the_hosts(cuda, scope):
    limits = {scope: {"gpu_memory": "5MiB", "memory": "1MiB"}}
    client = cuda.client(cuda.daemon(config={"limits": limits}))
    first = client.lease(1, device=cuda.devices[0])
    client.lease(BLOCK, device=cuda.devices[-1])

    for memory in {}, {"memory": AUTO}:
        with pytest.raises(Refused, match=f"OUT_OF_MEMORY.*limits.{scope}.gpu_memory") as refusal:
            client.lease(1, **memory)
        assert "4 MiB" in str(refusal.value)
    client.lease(MIB, HOST)

    client.release(first)
    wait_until(lambda: len(client.status().leases) == 2)
    client.lease(BLOCK)


def test_revoked_gpu_memory_is_freed_only_once_its_client_has_let_go(cuda, served, stubs):
    lease = stubs.lease()
    stubs.add_sub(side_by_side(lease))
    assert served.run("revoke", "--lease", str(lease.id)).returncode == 0
    assert list(stubs.next_loss().lease_ids) == [lease.id]

    wait_until(lambda: not served.registrations())
    stubs.store(span(lease), bytes(range(64)))
    assert stubs.load(span(lease)) == bytes(range(64))
    stubs.release(lease)
    wait_until(lambda: not stubs.status().leases)
