"""Whatever becomes of a stream's reader, the model stops without the garbage collector's help."""

import asyncio
import gc

import pytest

from python_client.helpers import interrupt_when, refused
from support import wait_until

ENDLESS = {"COUNT": [-1]}


@pytest.fixture(autouse=True)
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def model_stops(triton):
    def has_stopped():
        return triton.journal("repeat")[-1]["event"] == "cancelled"

    return lambda: wait_until(has_stopped, "the model to stop", timeout=20)


@pytest.mark.parametrize("where", ["in_the_stream", "in_the_body"])
def test_cancelling_a_task_in_async_for_stops_the_model(run, model_stops, where):
    async def test(_, repeat):
        async def read():
            parts = repeat.stream(ENDLESS)
            async for _ in parts:
                has_begun.set()
                if where == "in_the_body":
                    await asyncio.Event().wait()

        has_begun = asyncio.Event()
        task = asyncio.create_task(read())
        await has_begun.wait()
        task.cancel()
        await asyncio.wait([task])
        await asyncio.to_thread(model_stops)

    run(test, "repeat")


def test_break_stops_the_model(run, model, model_stops):
    async def test(_, repeat):
        async for _ in repeat.stream(ENDLESS):
            break
        model_stops()

    run(test, "repeat")
    for _ in model("repeat").stream(ENDLESS):
        break
    model_stops()


@pytest.mark.parametrize("how", ["cancelled", "send_fails"])
def test_hanging_up_on_a_streaming_response_stops_the_model(run, model_stops, how):
    """Starlette neither closes the generator nor drops it: its response is in a cycle."""

    async def test(_, repeat):
        async def body():
            async for part in repeat.stream(ENDLESS):
                yield part["PAYLOAD"].tobytes()

        async def stream_response():
            async for _ in body_iterator:
                has_sent.set()
                await connection

        body_iterator, has_sent = body(), asyncio.Event()
        connection = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(stream_response())
        await has_sent.wait()
        if how == "cancelled":
            task.cancel()
        else:
            connection.set_exception(BrokenPipeError())
        await asyncio.gather(task, return_exceptions=True)
        await asyncio.to_thread(model_stops)
        with refused("CANCELLED"):
            await anext(body_iterator)

    run(test, "repeat")


def test_a_cancellation_that_is_caught_and_kept_stops_the_model(run, model_stops):
    async def test(_, repeat):
        task = asyncio.current_task()
        with pytest.raises(asyncio.CancelledError) as kept:
            async for _ in repeat.stream(ENDLESS):
                task.cancel()
        await asyncio.to_thread(model_stops)
        assert kept.value.__traceback__

    run(test, "repeat")


def test_a_stream_goes_on_while_it_has_a_reader(run, triton):
    async def test(_, repeat):
        async def read():
            return [part["INDEX"].item() async for part in parts]

        with triton.gate() as gate:
            parts = repeat.stream({"COUNT": [3]}, parameters=gate.parameters)
            leaving, staying = asyncio.create_task(read()), asyncio.create_task(read())
            await asyncio.to_thread(gate.wait_for_arrival)
            leaving.cancel()
            await asyncio.wait([leaving])
        assert await staying == [0, 1, 2]

    run(test, "repeat")


def test_an_interrupt_that_is_kept_stops_the_model(model, model_stops, triton):
    repeat, gate = model("repeat"), triton.gate()
    with interrupt_when(gate.wait_for_arrival) as kept:
        for _ in repeat.stream(ENDLESS, parameters=gate.parameters):
            pass
    gate.open()
    model_stops()
    assert kept.value.__traceback__
