"""Threads, futures and rings."""

import concurrent.futures
import queue

import numpy as np

from python_client.helpers import MIB, four, held, ints, refused, registrations, step, time_out
from support import DEADLINE


def test_one_client_is_safe_from_many_threads(model):
    identity = model("identity_int32")

    def work(thread):
        for turn in range(20):
            sent = ints(1 + thread * 500 + turn, start=thread * 1000 + turn)
            with identity.lease(shapes={"INPUT0": sent.shape, "OUTPUT0": sent.shape}) as io:
                results = [
                    identity.submit({"INPUT0": sent}),
                    io.infer({"INPUT0": sent}),
                    identity.infer({"INPUT0": sent}),
                ]
                for result in (results[0].result(DEADLINE), *results[1:]):
                    np.testing.assert_array_equal(result["OUTPUT0"], sent)

    with concurrent.futures.ThreadPoolExecutor(24) as threads:
        list(threads.map(work, range(24)))


def test_slow_requests_on_many_threads_hold_up_no_other(client, model, triton, wait_until):
    slow, echo, gate = model("slow"), model("echo"), triton.gate()
    with concurrent.futures.ThreadPoolExecutor(20) as threads, gate:
        stuck = [threads.submit(slow.infer, four(n), parameters=gate.parameters) for n in range(20)]
        wait_until(lambda: client.status().sessions[0].in_flight == 20, "all to be sent")
        assert echo.infer(step(7))["OUTPUT0"].item() == 7
    assert [each.result()["OUTPUT0"][0] for each in stuck] == list(range(20))


def test_futures_complete_unwatched_and_copy_their_inputs_at_once(model):
    identity, done, frame = model("identity_int32"), queue.SimpleQueue(), ints(2000)
    for number in range(200):
        frame[:] = number
        identity.submit({"INPUT0": frame}, id=str(number)).add_done_callback(done.put)
    results = [done.get(timeout=DEADLINE).result() for _ in range(200)]
    assert all((result["OUTPUT0"] == int(result.id)).all() for result in results)
    assert len({result.id for result in results}) == 200


def test_large_inline_requests_and_replies_do_not_deadlock(model):
    identity = model("identity_bytes")
    leases = [identity.lease(shapes={"INPUT0": [1]}) for _ in range(12)]
    texts = [bytes([number]) * (MIB - 100) for number in range(12)]
    futures = [io.submit({"INPUT0": [text]}) for io, text in zip(leases, texts, strict=True)]
    assert [future.result(DEADLINE)["OUTPUT0"].item() for future in futures] == texts
    with refused("LIMIT_EXCEEDED", "64 MiB", "byte_sizes"):
        leases[0].infer({"INPUT0": [bytes(64 * MIB)]})
    assert leases[0].infer({"INPUT0": [b"on"]})["OUTPUT0"].item() == b"on"


def test_a_callback_may_infer_but_not_wait_for_a_future(model, triton):
    slow, gate, done = model("slow"), triton.gate(), queue.SimpleQueue()

    def callback(_):
        done.put(slow.infer(four(2))["OUTPUT0"].tolist())
        with slow.lease() as io, refused("INVALID_REQUEST", "callback"):
            io.submit()
            io.settle()
        done.put("refused")

    slow.submit(four(1), parameters=gate.parameters).add_done_callback(callback)
    gate.open()
    assert [done.get(timeout=DEADLINE) for _ in range(2)] == [[2] * 4, "refused"]


def test_a_cancelled_request_keeps_its_lease_until_it_settles(model, triton):
    gate = triton.gate()
    with model("slow").lease() as io:
        future = io.submit(four(1), parameters=gate.parameters)
        gate.wait_for_arrival()
        assert future.cancel()
        with refused("TIMEOUT"):
            io.settle(timeout=0.01)
        gate.open()
        assert io.infer(four(2))["OUTPUT0"].tolist() == [2] * 4


def test_a_ring_fills_one_slot_while_another_runs(client, model, triton):
    gate = triton.gate()
    with model("slow").ring(2) as ring:
        for turn in range(5):
            gate.close()
            with ring.acquire(DEADLINE) as first, ring.acquire(DEADLINE) as second:
                running = first.submit(four(turn), parameters=gate.parameters)
                assert second.infer(four(-turn))["OUTPUT0"].tolist() == [-turn] * 4
                gate.open()
                assert running.result(DEADLINE)["OUTPUT0"].tolist() == [turn] * 4
                del running
    assert registrations(client) <= 3
    assert held(client) == []


def test_a_ring_hands_out_only_what_both_sides_have_finished_with(model, triton):
    ring, gate = model("slow").ring(2), triton.gate()
    with ring.acquire() as abandoned:
        abandoned_id = abandoned.leases[0].id
        time_out(abandoned.infer, gate)
    for _ in range(2):
        with ring.acquire(DEADLINE) as mine:
            assert mine.leases[0].id != abandoned_id
            with refused("TIMEOUT", "slot"):
                ring.acquire(timeout=0.01)
    mine = ring.acquire(DEADLINE)
    gate.open()
    assert ring.acquire(DEADLINE).leases[0].id == abandoned_id


def test_a_result_kept_from_a_slot_never_shows_a_later_turn(model):
    ring, futures = model("slow").ring(1), []
    for turn in range(4):
        with ring.acquire(DEADLINE) as slot:
            futures.append(slot.submit(four(turn)))
    assert [future.result(DEADLINE)["OUTPUT0"][0] for future in futures] == [0, 1, 2, 3]


def test_a_dropped_slot_comes_back_with_its_full_shape(model):
    ring = model("echo").ring(1, shapes={"INPUT0": [8]})
    ring.acquire().reshape({"INPUT0": [2]})
    assert ring.acquire(DEADLINE)["INPUT0"].shape == (8,)


def test_releasing_a_ring_wakes_those_who_wait_for_it(model):
    ring = model("slow").ring(1)
    with ring.acquire() as slot, concurrent.futures.ThreadPoolExecutor() as threads:
        waiting = [threads.submit(ring.acquire) for _ in range(3)]
        ring.release()
        assert [each.exception(DEADLINE).reason for each in waiting] == ["LEASE_UNKNOWN"] * 3
        assert slot.infer(four(1))["OUTPUT0"].tolist() == [1] * 4


def test_a_slot_that_gets_other_memory_has_the_shapes_that_the_ring_was_made_with(model):
    shapes = {"INPUT0": [8]}
    ring = model("echo").ring(1, shapes=shapes)
    shapes["INPUT0"] = [2]
    with ring.acquire() as slot:
        kept = slot["INPUT0"]
    assert ring.acquire(DEADLINE)["INPUT0"].shape == kept.shape == (8,)
