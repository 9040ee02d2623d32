"""tritonclient.grpc.aio gets the same answers through the daemon."""

import asyncio

from tritonclient.grpc import InferenceServerException, aio

from dropin.app import number
from dropin.memory import Region, inline
from dropin.watching import forget_regions

MODELS = ["repeat", "running_sums"]


async def each(requests):
    for request in requests:
        yield request


async def program(address, region):
    """Gives every message and error that it got."""
    async with aio.InferenceServerClient(address) as client:
        told = [await client.is_server_ready(), await client.get_model_metadata("echo")]
        await client.register_system_shared_memory(region.name, region.file.key, region.file.size)
        told.append(await client.get_system_shared_memory_status(region.name))

        calls = [client.infer("echo", **region.io(value, 128 * value)) for value in range(16)]
        told += [result.get_response() for result in await asyncio.gather(*calls)]
        assert all(region.holds_output(value, 128 * value) for value in range(16))
        try:
            await client.infer("echo", [inline("WRONG", [1])])
        except InferenceServerException as error:
            told.append(str(error))

        step = {"model_name": "running_sums", "inputs": [inline("INPUT0", [2])], "sequence_id": 1}
        steps = [step | {"sequence_start": True}, step, step | {"sequence_end": True}]
        parts = [{"model_name": "repeat", "inputs": [inline("COUNT", [3])]}]
        for requests, output, expected in (
            (steps, "OUTPUT0", [2, 4, 6]),
            (parts, "INDEX", [0, 1, 2]),
        ):
            results = [result async for result, _ in client.stream_infer(each(requests))]
            assert [number(result, output) for result in results] == expected
            told += [result.get_response() for result in results]
        return told


def test_an_asyncio_program_is_told_the_same(triton, make_daemon, files):
    def run(address):
        files.clear()
        return asyncio.run(program(address, Region("data", files.create())))

    expected = run(triton.grpc_address)
    forget_regions(triton)
    assert run(make_daemon(http=True).target) == expected
