"""A timeout is a timeout, whatever Triton and the daemon do."""

import asyncio
import concurrent.futures
from pathlib import Path

import numpy as np
import pytest

import tensorlease
from conformance.test_promises import promptly, stopped
from python_client.helpers import MIB, abandon, four, held, ints, refused, step, time_out
from support import DEADLINE


def in_file(lease, value):
    return four(value)["INPUT0"].tobytes() in Path(lease.path).read_bytes()


def mappings():
    return Path("/proc/self/maps").read_text().count(" rw-s ")


@pytest.mark.parametrize("how", ["timeout", "wait_for"])
def test_the_camera_loop_goes_on_under_asyncio(run, triton, how):
    async def test(_, slow):
        async with slow.lease() as io:
            with triton.gate("slow") as gate:
                frame = 0
                while frame < 4 or not gate.arrivals:
                    io["INPUT0"][:] = frame = frame + 1
                    with promptly(), pytest.raises((TimeoutError, asyncio.TimeoutError)):
                        if how == "timeout":
                            await io.infer(timeout=0.1)
                        await asyncio.wait_for(io.infer(), 0.1)
                io["INPUT0"] = [77] * 4
                assert not in_file(io.leases[0], 77)
            assert (await io.infer())["OUTPUT0"].tolist() == [77] * 4

    run(test, "slow")


def test_views_reach_the_model_whenever_they_were_taken_and_never_an_abandoned_request(
    model, triton
):
    gate = triton.gate()
    with model("optional").lease(shapes={"INPUT1": [4]}) as io:
        before, output = io["INPUT0"], io.infer()["OUTPUT0"]
        before[:] = 1111
        time_out(io.infer, gate)
        before[:] = 2222
        during = io["INPUT1"]
        during[:] = 3333
        assert [in_file(io.leases[0], each) for each in (1111, 2222, 3333)] == [True, False, False]
        gate.open()
        assert io.infer()["OUTPUT0"].tolist() == [5555] * 4
        before[:], during[:] = 1, 2
        assert io.infer()["OUTPUT0"].tolist() == output.tolist() == [3] * 4


def test_outages_leave_no_memory_behind(client, model, triton, wait_until):
    slow, gate, counts = model("slow"), triton.gate(), []
    for turn in range(5):
        with slow.lease() as io:
            gate.close()
            abandon(io, gate)
            for frame in range(20):
                io["INPUT0"][:] = frame
                with pytest.raises(tensorlease.TimedOutError):
                    io.infer(timeout=0)
            counts.append(mappings())
            gate.open()
            if turn % 2:
                assert io.infer()["OUTPUT0"].tolist() == [19] * 4
        wait_until(lambda: not held(client), "the lease to return to the pool")
    assert max(counts) == counts[0]


def test_what_another_process_writes_meanwhile_is_kept(model, triton):
    gate = triton.gate()
    with model("optional").lease(shapes={"INPUT1": [4]}) as io:
        attached = tensorlease.attach(io.handle("INPUT1"))
        abandon(io, gate)
        io["INPUT0"][:] = 5
        attached[:] = 2
        gate.open()
        assert io.infer()["OUTPUT0"].tolist() == [7] * 4


def test_a_view_waits_for_a_future_only_until_that_is_cancelled(model, triton):
    gate = triton.gate()
    with model("slow").lease() as io, concurrent.futures.ThreadPoolExecutor() as threads, gate:
        future = io.submit(four(1), parameters=gate.parameters)
        gate.wait_for_arrival()
        view = threads.submit(lambda: io["INPUT0"])
        assert concurrent.futures.wait([view], timeout=0.05).not_done
        future.cancel()
        assert view.result(DEADLINE).tolist() == [1] * 4


def test_the_camera_loop_goes_on_in_a_raw_lease(client, model, triton):
    slow, gate, raw = model("slow"), triton.gate(), client.lease(32)

    def infer(**options):
        out = {"OUTPUT0": raw.array(np.int32, 4, 16)}
        return slow.infer({"INPUT0": raw.array(np.int32, 4)}, out=out, **options)["OUTPUT0"]

    raw.write(four(1111)["INPUT0"])
    time_out(infer, gate)
    raw.write(four(2222)["INPUT0"])
    with refused("TIMEOUT"):
        infer(timeout=0.01)
    assert not in_file(raw, 2222)
    assert slow.infer({"INPUT0": raw.array(np.int32, 4)})["OUTPUT0"].tolist() == [2222] * 4
    gate.open()
    assert infer().tolist() == [2222] * 4


def test_a_raw_lease_that_threads_share_is_never_switched_under_them(client, model, triton):
    slow, gate, raw = model("slow"), triton.gate(), client.lease(32)
    time_out(slow.infer, gate, {"INPUT0": raw.array(np.int32, 4)})
    with concurrent.futures.ThreadPoolExecutor() as threads, gate:
        writing = threads.submit(raw.write, four(2222)["INPUT0"], 16)
        assert concurrent.futures.wait([writing], timeout=0.05).not_done
    assert in_file(raw, 2222)


def test_every_call_keeps_its_timeout_while_the_daemon_is_stopped(client, daemon, model):
    slow, echo, strings = model("slow"), model("echo"), model("identity_bytes")
    io, inline = slow.lease(), strings.lease(shapes={"INPUT0": [1]})
    tracks = [model("running_sums").sequence() for _ in range(3)]
    for track in tracks:
        track.infer(step(1))
    calls = [
        io.infer,
        io.infer,
        io.settle,
        lambda **limit: slow.infer(four(1), **limit),
        lambda **limit: slow.submit(four(1), **limit).result(DEADLINE),
        lambda **limit: echo.infer({"INPUT0": ints(9000)}, **limit),
        lambda **limit: list(echo.stream(step(1), **limit)),
        lambda **limit: client.lease(MIB, **limit),
        lambda **limit: slow.ring(2, **limit),
        lambda **limit: tracks[0].infer(step(1), **limit),
        lambda **limit: tracks[1].submit(step(1), **limit).result(DEADLINE),
        tracks[1].end,
        tracks[2].end,
        slow.describe,
        client.models,
        client.statistics,
        # These fill the sockets, first a line's and then the shared one.
        lambda **limit: inline.infer({"INPUT0": [bytes(MIB)]}, **limit),
        *[lambda **limit: inline.submit(**limit).result(DEADLINE)] * 2,
        *[lambda **limit: slow.infer(four(1), **limit)] * 10,
    ]
    with stopped(daemon):
        for call in calls:
            with promptly(), refused("TIMEOUT"):
                call(timeout=0.02)
    assert io.infer(four(2))["OUTPUT0"].tolist() == [2] * 4
    assert slow.infer(four(3))["OUTPUT0"].tolist() == [3] * 4


def test_a_wait_ends_while_the_daemon_is_stopped(client, daemon):
    with stopped(daemon), concurrent.futures.ThreadPoolExecutor() as threads:
        ready = threads.submit(client.ready, wait=0.01)
        connect = threads.submit(tensorlease.connect, daemon.socket, wait=0.01)
        assert [call.exception(20).reason for call in (ready, connect)] == ["TIMEOUT"] * 2


def test_a_lease_that_is_granted_too_late_is_given_back(client, daemon, wait_until):
    with stopped(daemon), refused("TIMEOUT"):
        client.lease(MIB, timeout=0.2)
    client.status()
    wait_until(lambda: not client.leases() and not daemon.files(), "no lease to be left")


def test_tasks_keep_their_timeouts_however_many_need_a_thread(run, daemon):
    async def test(_, echo):
        def infer(timeout):
            return asyncio.create_task(echo.infer({"INPUT0": ints(9000)}, timeout=timeout))

        with stopped(daemon), promptly():
            patient = [infer(None) for _ in range(40)]
            with refused("TIMEOUT"):
                await infer(0.2)
        assert len(await asyncio.gather(*patient)) == 40

    run(test, "echo")
