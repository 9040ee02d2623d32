"""More calls at once than the 4,096 that a client keeps open."""

from conformance.test_promises import stopped
from python_client.helpers import MIB, four, session_of, step
from support import DEADLINE
from support.repository import identity_config

MANY = 5000


def test_calls_beyond_the_limit_wait_their_turn(daemon, client, triton):
    # With a dynamic batcher that cannot batch, Triton itself stalls on such a backlog.
    triton.add_model("unbatched", identity_config("INT32"))
    echo = client.model("unbatched")
    echo.infer(step(0))
    with stopped(daemon):
        futures = [echo.submit(step(number)) for number in range(MANY)]
    assert [each.result(DEADLINE)["OUTPUT0"].item() for each in futures] == list(range(MANY))


def test_a_full_connection_loses_nothing_that_frees(client, daemon, model, triton, wait_until):
    counter, slow, one_slot = model("counter"), model("slow"), model("running_sum")
    raw, io, track, gate = client.lease(MIB), slow.lease(), one_slot.sequence(), triton.gate()
    track.infer(step(1))
    abandoned = io.submit(parameters=gate.parameters)
    endless = model("repeat").stream({"COUNT": [-1]})
    next(endless)
    gate.wait_for_arrival()
    with triton.gate("counter"):
        futures = [counter.submit(step(0)) for _ in range(MANY)]
        wait_until(lambda: session_of(client).in_flight > 3000, "the connection to fill")
        late = counter.submit(step(0), timeout=0.05).exception(DEADLINE)
        assert (late.reason, late.outcome) == ("TIMEOUT", "NOT_RUN")

        raw.release()
        client.trim()
        wait_until(lambda: raw.path not in map(str, daemon.files()), "the lease to go")
        abandoned.cancel()
        gate.open()
        assert io.infer(four(2), timeout=DEADLINE)["OUTPUT0"].tolist() == [2] * 4
        endless.close()
        wait_until(
            lambda: triton.journal("repeat")[-1]["event"] == "cancelled", "the model to stop"
        )
        del track
        wait_until(lambda: triton.journal("running_sum")[-1]["end"], "the sequence to be ended")

        assert not any(each.done() for each in futures)
        for each in futures[:-1]:
            each.cancel()
    assert futures[-1].result(DEADLINE)["RUNS"].item() > 0


def test_steps_that_wait_for_a_slot_do_not_starve_its_holder(client, model, wait_until):
    one_slot = model("running_sum")
    with one_slot.sequence() as holder, one_slot.sequence() as waiter:
        holder.infer(step(1))
        waiting = [waiter.submit(step(1)) for _ in range(MANY)]
        wait_until(lambda: session_of(client).in_flight > 3000, "the connection to fill")
        steps = [holder.submit(step(1)) for _ in range(3)]
        assert [each.result(DEADLINE)["OUTPUT0"].item() for each in steps] == [2, 3, 4]
        for each in reversed(waiting[10:]):
            each.cancel()
        holder.close()
        assert waiting[9].result(DEADLINE)["OUTPUT0"].item() == 10
