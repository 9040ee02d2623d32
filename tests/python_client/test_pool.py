"""Leases by size, and the pool behind all leases."""

import os
from pathlib import Path

import numpy as np
import pytest

from python_client.helpers import MIB, four, held, ints, refused, run_python, session_of, time_out
from tensorlease._session import Session


def test_a_raw_lease_is_shared_memory(client):
    with client.lease(100) as lease:
        assert (lease.byte_size, lease.memory, lease.read()) == (100, "host", bytes(100))
        lease.write(b"abcd", 96)
        lease.write(np.array([1, 2], ">i2"))
        lease.array(np.uint8, (2, 2), 4)[:] = [[3, 4], [5, 6]]
        with open(lease.path, "rb") as file:
            assert file.read(100) == bytes([1, 0, 2, 0, 3, 4, 5, 6]) + bytes(88) + b"abcd"
        assert (lease.read(2, 97), lease.array("i4").shape) == (b"bc", (25,))
        assert held(client) == [lease.id]


def test_a_raw_lease_refuses_what_lies_outside_it(client):
    lease = client.lease(100)
    with refused("SLICE_OUT_OF_RANGE", "5 bytes", "96", "100"):
        lease.write(b"abcde", 96)
    with refused("SLICE_OUT_OF_RANGE"):
        lease.array("f8", 13)
    with refused("INVALID_REQUEST", "offset"):
        lease.read(1, -1)
    with refused("INVALID_REQUEST", "object"):
        lease.array(object, 1)
    for size in (0, -1, 1.5, 2**70):
        with refused("INVALID_REQUEST", "byte_size"):
            client.lease(size)
    with refused("OUT_OF_MEMORY"):
        client.lease(2**50)
    assert held(client) == [lease.id]


def test_raw_leases_serve_as_inputs_and_outputs(client, model):
    arrays = [client.lease(64).array(np.int32, (1, 16)) for _ in range(4)]
    arrays[0][:], arrays[1][:] = ints(16), 1
    inputs, out = {"INPUT0": arrays[0], "INPUT1": arrays[1]}, {"OUTPUT0": arrays[2]}
    result = model("simple").infer(inputs, out=out | {"OUTPUT1": arrays[3]})
    assert np.shares_memory(result["OUTPUT0"], arrays[2])
    assert (arrays[2].tolist(), arrays[3].tolist()) == ([[*range(1, 17)]], [[*range(-1, 15)]])
    assert len(client.leases()) == 4
    with refused("TENSOR_MISMATCH", "OUTPUT0", "float32"):
        model("simple").infer(inputs, out={"OUTPUT0": arrays[2].view(np.float32)})


def test_out_waits_for_the_request_that_timed_out(client, model, triton):
    slow, gate, lease = model("slow"), triton.gate(), client.lease(16)
    out = {"OUTPUT0": lease.array(np.int32)}
    # Triton writes an output itself only once the model has kept to its declared size.
    slow.infer(four(0), out=out)
    time_out(lambda **options: slow.infer(four(1), out=out, **options), gate)
    with refused("TIMEOUT", "earlier request"):
        slow.infer(four(2), out=out, timeout=0.01)
    gate.open()
    lease.settle()
    assert lease.array(np.int32).tolist() == [1] * 4
    assert slow.infer(four(2), out=out)["OUTPUT0"].tolist() == [2] * 4


def test_another_clients_view_is_copied(connect, model):
    theirs = connect().lease(16).array(np.int32)
    theirs[:] = 7
    assert model("slow").infer({"INPUT0": theirs})["OUTPUT0"].tolist() == [7] * 4


def test_a_pooled_lease_costs_no_call_and_is_zeroed(client, model):
    slow = model("slow")
    with slow.lease(), client.lease(MIB) as first:
        first.write(b"old")
    before = session_of(client).calls
    for size in (MIB, MIB - 1, MIB // 2):
        with slow.lease(), client.lease(size) as again:
            assert (again.id, again.read(3)) == (first.id, bytes(3))
            again.write(b"new")
    assert session_of(client).calls == before


def test_a_dropped_lease_returns_when_its_last_view_goes(client):
    lease = client.lease(MIB)
    first, view = lease.id, memoryview(lease.array()[10:])
    del lease
    assert held(client) == [first]
    del view
    assert held(client) == []
    assert client.lease(MIB).id == first


def test_the_pool_is_bounded_in_bytes(connect, daemon, wait_until):
    client = connect(pool_bytes=2 * MIB)
    for lease in [client.lease(MIB) for _ in range(5)]:
        lease.release()
    wait_until(lambda: len(daemon.files()) == 2, "all but two leases to go")
    client.trim()
    wait_until(lambda: not daemon.files(), "the pool to be emptied")


def test_idle_leases_expire_while_the_program_is_idle(connect, daemon, wait_until):
    client = connect(pool_idle=0.1)
    kept, dropped = client.lease(MIB), client.lease(MIB)
    del dropped
    wait_until(lambda: list(map(str, daemon.files())) == [kept.path], "the idle lease to go")


def test_a_refusal_for_want_of_room_empties_every_pool(connect, daemon, wait_until):
    idle, busy = connect(pool_idle=3600), connect(pool_idle=3600)
    kept = idle.lease(MIB)
    for client in (idle, busy):
        client.lease(MIB).release()
    with refused("OUT_OF_MEMORY", "/dev/shm"):
        busy.lease(2**40)
    wait_until(lambda: list(map(str, daemon.files())) == [kept.path], "the pools to be emptied")


def test_leases_keep_no_descriptors_open(client):
    client.lease(1).release()
    before = len(os.listdir("/proc/self/fd"))
    leases = [client.lease(1) for _ in range(50)]
    assert len({lease.id for lease in leases}) == 50
    assert len(os.listdir("/proc/self/fd")) <= before


def test_without_a_gpu_cuda_says_why_and_auto_falls_back(daemon, triton):
    triton.load("slow")
    script = """if True:
        import os; os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import tensorlease
        model = tensorlease.connect().model("slow")
        try:
            model.lease(memory="cuda")
        except tensorlease.Error as error:
            print(error.reason, "GPU memory" in str(error))
        io = model.lease(memory="auto")
        print(io.infer({"INPUT0": [1, 2, 3, 4]})["OUTPUT0"].tolist())
        print([(lease.memory, bool(lease.fallback_reason)) for lease in io.leases])
    """
    expected = ["MEMORY_UNAVAILABLE True", "[1, 2, 3, 4]", "[('host', True)]"]
    assert run_python(daemon, "-c", script) == expected


@pytest.mark.parametrize("kind", ["lease", "ring"])
def test_one_callers_tokens_do_not_reach_the_next(client, model, run, kind):
    def handle(io, count):
        io["IMAGES"][0, 0, :count, 0] = 1

    async def with_asyncio(_, sums):
        ring = await sums.ring(1, shapes=shapes)
        for count in (400, 3, 3):
            async with sums.lease(shapes=shapes) if kind == "lease" else ring.acquire() as io:
                handle(io, count)
                assert (await io.infer())["SUM"].item() == count

    sums, shapes = model("image_sum"), {"IMAGES": (1, 1, 512, 3)}
    take = sums.ring(1, shapes=shapes).acquire if kind == "ring" else None
    for count in (400, 3, 3):
        with take() if take else sums.lease(shapes=shapes) as io:
            assert not any(Path(io.leases[0].path).read_bytes())
            handle(io, count)
            assert io.infer()["SUM"].item() == count
    assert len(client.leases()) == 1
    run(with_asyncio, "image_sum")


def test_a_ring_replaces_a_lost_lease_before_the_daemons_event_has_come(model, monkeypatch):
    monkeypatch.setattr(Session, "lose", lambda *_: None)
    ring = model("slow").ring(1)
    with ring.acquire() as io:
        lost = io.leases[0].path
        io.infer()
        os.truncate(lost, 0)
        with refused("LEASE_LOST"):
            io.infer()
    del io

    with ring.acquire() as io:
        assert io.leases[0].path != lost
        io["INPUT0"][:] = 2
        assert io.infer()["OUTPUT0"].tolist() == [2] * 4
