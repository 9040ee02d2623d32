"""Where a library puts tensors, and how it reuses its leases and those of a pool."""

import concurrent.futures
import contextlib
import os

import numpy as np
import pytest

from conformance.checks import assert_echo, assert_echoes, cancel, counted
from conformance.driver import Failure, refused
from conformance.tensors import four, ints, noise, same
from support import wait_until
from support.repository import identity_config

INLINE_BYTES = 4096
SECOND_PAIR = """
    input { name: "INPUT1" data_type: TYPE_UINT8 dims: [-1] }
    output { name: "OUTPUT1" data_type: TYPE_UINT8 dims: [-1] }
"""


def leases_made(daemon):
    return counted(daemon, "registrations")


def test_inputs_go_inline_up_to_4096_bytes_in_all(client, daemon, triton):
    model = client.model(triton.add_model("two_inputs", identity_config("UINT8") + SECOND_PAIR))
    for size, leases in [(INLINE_BYTES, 0), (INLINE_BYTES + 1, 1)]:
        inputs = {"INPUT0": noise(1001), "INPUT1": noise(size - 1001)}
        assert same(model.infer(inputs, outputs=["OUTPUT1"])["OUTPUT1"], inputs["INPUT1"])
        assert leases_made(daemon) == leases


def test_a_large_output_comes_inline_at_first_and_then_in_room_that_is_reused(load, daemon):
    model = load("detector")

    def detect(count):
        result = model.infer({"COUNT": ints(count)})
        assert same(result["BOXES"], np.arange(4 * count, dtype=np.float32).reshape(count, 4))
        assert same(result["LABELS"], np.arange(count, dtype=np.int32))

    detect(70_000)  # By default the daemon would make a lease for so much.
    assert leases_made(daemon) == 0
    for count in (1000, 0, 999, 1000, 1, 1000):
        detect(count)
    # A driver may still hold one result when it is asked for the next.
    assert 1 <= leases_made(daemon) <= 3


@pytest.mark.parametrize("leased", [False, True], ids=["simple", "leased"])
def test_large_outputs_are_right_as_they_grow_and_shrink_and_leave_no_leases(load, daemon, leased):
    model, sent = load("identity_uint8"), noise(5 << 20)
    infer = model.make("lease", shapes={"INPUT0": sent.shape}).run if leased else model.infer
    for size in (2 << 20, 2 << 20, 5 << 20, 5 << 20, 7):
        assert_echoes(infer, {"INPUT0": sent[-size:]})
    before = leases_made(daemon)
    for shift in range(8):
        assert_echoes(infer, {"INPUT0": sent[shift : shift + (2 << 20)]})
    assert leases_made(daemon) - before <= 4


def test_outputs_come_inline_if_their_room_is_refused(connect, make_daemon, triton):
    triton.load("detector")
    daemon = make_daemon(config={"limits": {"per_session": {"memory": "64KiB"}}})
    model = connect(daemon).model("detector")
    for _ in range(2):
        result = model.infer({"COUNT": ints(5000)})
        assert same(result["BOXES"], np.arange(20_000, dtype=np.float32).reshape(5000, 4))
        assert same(result["LABELS"], np.arange(5000, dtype=np.int32))
    assert leases_made(daemon) == 0


def test_many_sizes_take_a_handful_of_leases(load, daemon):
    model, sent = load("identity_uint8"), noise(300_000)
    for size in np.random.default_rng(1).integers(150_000, sent.size, 60):
        assert_echoes(model.infer, {"INPUT0": sent[-size:]})
    assert leases_made(daemon) <= 8


def test_a_closed_lease_is_reused_with_none_of_its_bytes(load, daemon):
    model = load("identity_uint8")
    large = model.make("lease", shapes={"INPUT0": [60_000]})
    large.call("write", inputs={"INPUT0": noise(60_000)})
    (file,) = daemon.files()
    large.close()
    model.make("lease", shapes={"INPUT0": [40_000]})
    assert daemon.files() == [file]
    assert not any(file.read_bytes())


def test_a_closed_lease_is_not_reused_while_triton_has_it(load, daemon, triton):
    model, gate = load("slow"), triton.gate()
    abandoned = model.make("lease")
    (file,) = daemon.files()
    cancel(abandoned, gate)
    abandoned.close()
    assert_echo(model.make("lease").run(four(2222)), 2222)
    assert four(2222)["INPUT0"].tobytes() not in file.read_bytes()


def test_idle_leases_go_before_a_quota_refuses(connect, make_daemon, triton):
    triton.load("identity_uint8")
    daemon = make_daemon(config={"limits": {"per_session": {"leases": 1}}})

    def lease_in_place_of_an_idle_one():
        """The daemon waits only 250 ms for a release, so after a stall a new client starts over."""
        model = connect(daemon).model("identity_uint8")
        model.make("lease", shapes={"INPUT0": [4]}).close()
        with contextlib.suppress(Failure):
            return model.make("lease", shapes={"INPUT0": [1 << 20]})

    assert_echoes(wait_until(lease_in_place_of_an_idle_one).run, {"INPUT0": noise(9)})


def test_a_pools_lease_comes_back_with_its_full_shape(load):
    pool = load("identity_int32").make("pool", size=1, shapes={"INPUT0": [8]})
    lease = pool.make("acquire")
    assert_echoes(lease.run, {"INPUT0": ints(1, 2)})
    lease.close()
    assert same(pool.make("acquire").run()["OUTPUT0"], np.zeros(8, np.int32))


def test_what_is_written_after_a_cancellation_does_not_reach_a_pools_next_user(load, triton):
    pool, gate = load("slow").make("pool", size=1), triton.gate()
    lease = pool.make("acquire")
    cancel(lease, gate)
    lease.call("write", inputs=four(7))
    lease.close()
    gate.open()
    assert_echo(pool.make("acquire").run(), 0)


def revoke(daemon):
    (granted,) = daemon.status()["leases"]
    assert daemon.run("revoke", "--lease", str(granted["id"])).returncode == 0


def truncate(daemon):
    (file,) = daemon.files()
    os.truncate(file, 0)


@pytest.mark.parametrize("damage", [revoke, truncate])
@pytest.mark.parametrize("pooled", [False, True], ids=["lease", "pool"])
def test_a_lease_that_was_lost_is_replaced(load, daemon, pooled, damage):
    model = load("slow")
    pool = model.make("pool", size=1) if pooled else None

    def take():
        return pool.make("acquire") if pooled else model.make("lease")

    lease = take()
    assert_echo(lease.run(four(1)), 1)
    damage(daemon)
    with refused("LEASE_LOST"):
        lease.run()
    lease.close()
    assert_echo(take().run(four(2)), 2)


def test_an_empty_pool_makes_callers_wait(load):
    pool = load("slow").make("pool", size=2)
    first, _ = pool.make("acquire"), pool.make("acquire")
    with refused("TIMEOUT"):
        pool.make("acquire", timeout_ms=100)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiting = threads.submit(pool.make, "acquire")
        first.close()
        assert_echo(waiting.result().run(four(5)), 5)


def test_closing_the_client_wakes_those_who_wait_for_a_pool(client, load):
    pool = load("slow").make("pool", size=1)
    pool.make("acquire")
    waiting = pool.start("acquire", **{"as": "never"})
    assert concurrent.futures.wait([waiting], timeout=0.1).not_done
    client.close()
    with pytest.raises(Failure):
        waiting.reply()
