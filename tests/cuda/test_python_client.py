"""The Python client with GPU memory."""

import asyncio
import contextlib
import os
import subprocess
import sys

import numpy as np
import pytest

import tensorlease
from cuda.harness.emulation import Status
from cuda.harness.python_app import ByDlpack, ByInterface, Consumer, in_app
from support import DEADLINE, wait_until
from tensorlease import aio

ROW = np.arange(16, dtype=np.int32).reshape(1, 16)
PAIR = {"INPUT0": ROW, "INPUT1": np.ones_like(ROW)}
MIB = 1 << 20


def assert_add_sub(result, first=ROW):
    np.testing.assert_array_equal(np.asarray(result["OUTPUT0"]), first + 1)
    np.testing.assert_array_equal(np.asarray(result["OUTPUT1"]), first - 1)


def in_use(client):
    return [lease for lease in client.leases() if not lease.pooled]


def add_sub_both_ways(client):
    simple = client.model("simple")
    arrays = [client.lease(64, memory="cuda").array(np.int32, (1, 16)) for _ in range(4)]
    for array, values in zip(arrays, PAIR.values(), strict=False):
        array.copy_from(values)
    out = {"OUTPUT0": arrays[2], "OUTPUT1": arrays[3]}
    simple.infer({"INPUT0": arrays[0], "INPUT1": arrays[1]}, out=out)
    assert_add_sub(out)
    assert len(client.leases()) == 4

    with simple.lease(memory="cuda") as io:
        result = io.infer(PAIR)
        assert [lease.memory for lease in io.leases] == ["cuda"]
        assert isinstance(result["OUTPUT0"], tensorlease.DeviceArray)
        assert_add_sub(result)


@in_app("simple", http=False)
def test_four_leases_and_one_layout_over_grpc(client):
    add_sub_both_ways(client)


@in_app("simple")
def test_four_leases_and_one_layout_over_the_fastest_route(client):
    add_sub_both_ways(client)


@in_app("simple")
def test_a_producer_still_writing_on_its_stream_gets_the_right_answer(client, driver):
    class TorchStream:
        cuda_stream = None

    driver.use(0)
    side = TorchStream.cuda_stream = driver.create_stream()
    with client.model("simple").lease(memory="cuda") as io:
        io.infer(PAIR)
        for turn, (stream, named) in enumerate([(0, None), (side, side), (side, TorchStream)], 1):
            for run in (io.infer, lambda **options: io.submit(**options).result(DEADLINE)):
                io["INPUT0"] = ROW
                frame = (ROW * turn + 5).tobytes()
                driver.queue_write(io["INPUT0"].pointer, frame, stream)
                assert_add_sub(run(cuda_stream=named), ROW * turn + 5)


@in_app("simple")
def test_ten_thousand_frames_open_one_handle(client, emulation):
    simple = client.model("simple")
    for frame in range(10_000):
        with simple.lease(memory="cuda") as io:
            result = io.infer({"INPUT0": ROW + frame, "INPUT1": ROW} if frame % 100 == 0 else None)
            if frame % 100 < 2:  # The lease after one that was filled is zeros again.
                assert result["OUTPUT1"].numpy()[0, 0] == (0 if frame % 100 else frame)
            del result
    assert emulation.count("cuIpcOpenMemHandle", os.getpid()) == 1
    assert client.status().counters.registrations == 1


@in_app("simple", visible=[1, 0])
def test_a_reversed_device_order_works_and_the_current_device_stays(client, driver, devices):
    simple = client.model("simple")
    for current in (None, 0):
        if current is not None:
            driver.use(current)
        for device, uuid in ((None, devices[1]), (1, devices[0]), (devices[0].lower(), devices[0])):
            with simple.lease(memory="cuda", device=device) as io:
                assert_add_sub(io.infer(PAIR))
                assert io.leases[0].device == io["INPUT0"].device == uuid
                assert io["INPUT0"].__dlpack_device__() == (2, driver.devices().index(uuid))
                assert [lease.memory for lease in in_use(client) if lease.state == "leased"] == [
                    uuid
                ]
            client.trim()
            assert driver.current() == current


@in_app("simple", gpus=2)
def test_a_layout_may_mix_gpus_host_and_inline(client, devices):
    memory = {"INPUT0": "cuda", "OUTPUT0": "cuda"}
    layout = {"memory": memory, "device": {"INPUT0": 1}, "inline": ["INPUT1"]}
    with client.model("simple").lease(**layout) as io:
        result = io.infer(PAIR)
        assert_add_sub(result)
        assert (io["INPUT0"].device, result["OUTPUT0"].device) == (devices[1], devices[0])
        assert type(result["OUTPUT1"]) is np.ndarray


@in_app("strings")
def test_strings_work_on_the_gpu(client):
    strings, room = [b"", b"ends in NUL\0", "é".encode()], {"INPUT0": 100, "OUTPUT0": 100}
    with client.model("strings").lease(
        shapes={"INPUT0": [3]}, byte_sizes=room, memory="cuda"
    ) as io:
        assert [lease.memory for lease in io.leases] == ["cuda"]
        assert io.infer({"INPUT0": strings})["OUTPUT0"].tolist() == strings


@in_app()
def test_views_are_exported_in_place_and_copied_to_and_from_numpy(client, driver):
    driver.use(0)
    lease = client.lease(4096, memory="cuda")
    for dtype, dlpack_type in (("f2", (2, 16)), ("i8", (0, 64)), ("u1", (1, 8)), ("?", (6, 8))):
        values = np.arange(6).reshape(3, 2).astype(dtype).T
        view = lease.array(dtype, (2, 3), offset=256)
        view.copy_from(values)
        tensor, interface = Consumer(view), view.__cuda_array_interface__
        assert (tensor.shape, tensor.type, tensor.device) == ((2, 3), dlpack_type, (2, 0))
        assert (interface["shape"], np.dtype(interface["typestr"])) == ((2, 3), dtype)
        assert interface["data"] == (tensor.pointer, False)
        assert driver.read(tensor.pointer, values.nbytes) == values.tobytes()
        driver.write(tensor.pointer, values[::-1].tobytes())
        np.testing.assert_array_equal(view.numpy(), values[::-1])
        assert lease.read(values.nbytes, 256) == values[::-1].tobytes()
        tensor.delete()
    assert Consumer(lease.array([("bfloat16", "<u2")], 4)).type == (4, 16)
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(view)[:] = 0
    with pytest.raises(BufferError):
        view.__dlpack__(dl_device=(1, 0))
    with pytest.raises(tensorlease.InvalidRequestError, match="GPU lease cannot be attached"):
        lease.handle()


@in_app()
def test_a_consumer_keeps_the_lease_alive_even_past_the_client(client, driver, socket):
    driver.use(0)
    with client.lease(4, memory="cuda") as lease:
        lease.write(b"kept")
        tensor = Consumer(lease.array())
        lease.array().__dlpack__()  # One that no one takes must not keep it.
    with client.lease(4, memory="cuda") as later:
        later.write(b"late")
    client.close()
    watcher = tensorlease.connect(socket)
    wait_until(lambda: [each.id for each in watcher.status().leases] == [lease.id])
    assert driver.read(tensor.pointer, 4) == b"kept"
    tensor.delete()

    def is_released():
        watcher.trim()  # Only a call of the program's may wait for kernels on the dropped view.
        return not watcher.status().leases

    wait_until(is_released, "the last view's lease to be released")


@in_app()
def test_an_idle_lease_expires_during_a_capture_without_spoiling_it(driver, socket):
    driver.use(0)
    client = tensorlease.connect(socket, pool_idle=0.2)
    with client.lease(4, memory="cuda") as lease:
        driver.queue_write(lease.array().pointer, b"late", driver.create_stream())
    with driver.capturing():
        wait_until(lambda: not client.status().leases, "the idle lease to be given back")


@in_app()
def test_a_view_that_outlives_its_lease_is_given_back_only_by_the_program(driver, socket):
    driver.use(0)
    client = tensorlease.connect(socket, pool_idle=0.2)
    with client.lease(4, memory="cuda") as lease:
        view = lease.array()
    driver.queue_write(view.pointer, b"late", driver.create_stream())
    with driver.capturing():
        del view
        client.lease(4).release()  # It goes idle later, so it expires later.
        wait_until(lambda: [each.id for each in client.status().leases] == [lease.id])
    client.trim()
    wait_until(lambda: not client.status().leases, "the lease to be given back")


@in_app("simple")
def test_a_private_copy_that_is_dropped_during_a_capture_does_not_spoil_it(client, driver, gate):
    driver.use(0)
    with client.model("simple").lease(memory="cuda") as io:
        abandoned = io.submit(parameters=gate.parameters)
        gate.wait_for_arrival()
        abandoned.cancel()
        view = io["INPUT0"]
        gate.open()
    with driver.capturing():
        del view


@in_app()
def test_work_queued_on_a_dropped_view_never_hits_the_next_user(client, driver):
    driver.use(0)
    side = driver.create_stream()
    with client.lease(4, memory="cuda") as first:
        driver.queue_write(first.array().pointer, b"late", side)
    with client.lease(4, memory="cuda") as second:
        assert second.id == first.id
        second.write(b"mine")
        driver.synchronize(side)
        assert second.read() == b"mine"
        driver.queue_write(second.array().pointer, b"late", side)
    client.trim()  # The emulation objects if a handle is closed under queued work.


@in_app("simple")
def test_gpu_sources_may_lie_in_their_destinations(client):
    for memory in ("cuda", {"INPUT0": "cuda"}):
        with client.model("simple").lease(memory=memory) as io:
            io["INPUT0"] = np.full_like(ROW, 10)
            result = io.infer({"INPUT0": np.full_like(ROW, 100), "INPUT1": io["INPUT0"]})
            assert np.asarray(result["OUTPUT1"]).tolist() == [[90] * 16]
            result = io.infer({"INPUT0": io["INPUT1"], "INPUT1": io["INPUT0"]})
            assert np.asarray(result["OUTPUT1"]).tolist() == [[-90] * 16]

    raw = client.lease(8, memory="cuda")
    raw.write(b"abcdefgh")
    raw.array(shape=6, offset=2).copy_from(raw.array(shape=6))
    assert raw.read() == b"ababcdef"


@in_app("simple")
def test_a_swap_under_asyncio_is_made_once(socket):
    async def main():
        async with aio.connect(socket) as client:
            simple = await client.model("simple")
            async with simple.lease(memory={"OUTPUT0": "cuda"}) as io:
                io["INPUT0"][:], io["INPUT1"][:] = 10, 100
                result = await io.infer({"INPUT0": io["INPUT1"], "INPUT1": io["INPUT0"]})
                assert result["OUTPUT1"].tolist() == [[90] * 16]

    asyncio.run(main())


@in_app()
def test_a_pooled_gpu_lease_is_zeroed(client):
    with client.lease(4, memory="cuda") as first:
        first.write(b"mine")
    with client.lease(4, memory="cuda") as second:
        assert (second.id, second.read()) == (first.id, bytes(4))


@in_app("simple")
def test_the_camera_loop_goes_on_while_a_gpu_lease_is_unsettled(client, driver, gate):
    driver.use(0)
    with client.model("simple").lease(memory="cuda") as io:
        io.infer(PAIR)
        in_lease = io["INPUT0"].pointer
        abandoned = io.submit(parameters=gate.parameters)
        gate.wait_for_arrival()
        abandoned.cancel()
        for frame in range(3):
            io["INPUT0"].copy_from(ROW + frame)
            with pytest.raises(tensorlease.TimedOutError):
                io.infer(timeout=0.01)
        assert driver.read(in_lease, ROW.nbytes) == ROW.tobytes()

        kept = io["INPUT0"]
        gate.open()
        assert_add_sub(io.infer(), ROW + 2)
        kept.copy_from(ROW * 5)
        assert_add_sub(io.infer(), ROW * 5)
        io["INPUT0"] = ROW * 6
        del kept
        assert_add_sub(io.infer(), ROW * 6)
        assert io["INPUT0"].pointer == in_lease


@in_app("simple", "matrix")
def test_model_infer_takes_gpu_tensors(client, driver):
    simple = client.model("simple")
    for turn, kind in enumerate((ByDlpack, ByInterface)):
        on_host = simple.infer({**PAIR, "INPUT0": kind(driver, ROW + turn)})
        assert type(on_host["OUTPUT0"]) is np.ndarray
        assert_add_sub(on_host, ROW + turn)
        on_gpu = simple.infer({**PAIR, "INPUT0": kind(driver, ROW - turn)}, memory="cuda")
        assert_add_sub(simple.infer({**PAIR, "INPUT0": on_gpu["OUTPUT0"]}), ROW - turn + 1)

        with simple.lease() as io:
            assert_add_sub(io.infer({**PAIR, "INPUT0": kind(driver, ROW * 3)}), ROW * 3)
        with pytest.raises(tensorlease.InvalidRequestError, match="'INPUT0' takes int32.*int64"):
            simple.infer({**PAIR, "INPUT0": kind(driver, ROW.astype(np.int64))})
        transposed = kind(driver, np.zeros((2, 3), np.float32), strides=(4, 8))
        with pytest.raises(tensorlease.InvalidRequestError, match="'INPUT0'.*not contiguous"):
            client.model("matrix").infer({"INPUT0": transposed})


@in_app("simple", visible=[1])
def test_a_gpu_that_the_client_cannot_see_is_refused_or_passed_over(client, devices):
    for unseen in (devices[0], 1):
        with pytest.raises(tensorlease.Error, match=f"cannot see.*{devices[1]}") as caught:
            client.lease(4, memory="cuda", device=unseen)
        assert caught.value.reason == "MEMORY_UNAVAILABLE"
        with client.model("simple").lease(memory="auto", device=unseen) as io:
            assert_add_sub(io.infer(PAIR))
            assert io.leases[0].memory == "host"
            assert "cannot see" in io.leases[0].fallback_reason
    wait_until(lambda: {lease.memory for lease in client.leases()} == {"host"})
    assert client.lease(4, memory="auto").device == devices[1]


@in_app()
def test_a_handle_that_cannot_be_opened_is_given_back(client, emulation):
    with emulation.failing("cuIpcOpenMemHandle", os.getpid(), Status.NOT_SUPPORTED):
        with pytest.raises(tensorlease.Error, match="NOT_SUPPORTED"):
            client.lease(4, memory="cuda")
        wait_until(lambda: not client.leases(), "the lease to be released")
        assert "NOT_SUPPORTED" in client.lease(4, memory="auto").fallback_reason


@in_app(config={"cuda": {"limit": "8MiB"}})
def test_a_full_gpu_is_relieved_from_the_pools(client, socket):
    idle = tensorlease.connect(socket, pool_idle=3600)
    idle.lease(4 * MIB, memory="cuda").release()
    client.lease(MIB, memory="cuda").release()

    def lease_all():
        with contextlib.suppress(tensorlease.Error):  # A starved neighbour may answer late.
            return client.lease(8 * MIB, memory="cuda")

    whole = wait_until(lease_all, "both pools to be emptied")
    assert idle.leases() == []
    with pytest.raises(tensorlease.Error) as caught:
        client.lease(1, memory="cuda")
    assert (caught.value.reason, len(whole.read())) == ("OUT_OF_MEMORY", 8 * MIB)


@in_app("simple", config={"cuda": {"limit": "8MiB"}})
def test_an_input_on_a_full_gpu_goes_inline(client, driver):
    simple = client.model("simple")
    with client.lease(8 * MIB, memory="cuda"):
        assert_add_sub(simple.infer({**PAIR, "INPUT0": ByDlpack(driver, ROW * 2)}), ROW * 2)
        with pytest.raises(tensorlease.Error) as caught:
            simple.infer(PAIR, memory="cuda")
    assert caught.value.reason == "OUT_OF_MEMORY"


@in_app("slow")
def test_exiting_in_mid_inference_with_live_exports_is_clean(client, gate):
    io = client.model("slow").lease(memory="cuda")
    sys.kept_until_exit = Consumer(io["INPUT0"]), io["INPUT0"].__dlpack__()
    io.submit(parameters=gate.parameters)
    gate.wait_for_arrival()


def test_a_gpu_lease_is_lost_with_its_daemon_and_closed_with_its_last_view(cuda, emulation):
    script = """if True:
        import sys, tensorlease
        client = tensorlease.connect(sys.argv[1], reconnect_wait=60)
        kept, host = client.lease(64, memory="cuda"), client.lease(64)
        view = kept.array()
        client.lease(64, memory="cuda").release()
        input("leased\\n")
        print([lease.id for lease in client.leases() if lease.state == "leased"] == [host.id])
        try:
            kept.read()
        except tensorlease.Error as error:
            input(f"{error.reason}\\n")
        del view
        input()
    """
    daemon = cuda.daemon()
    command = [sys.executable, "-c", script, daemon.socket]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=os.environ | cuda.env(), **pipes) as app:
        assert app.stdout.readline() == "leased\n"
        daemon.restart()
        app.stdin.write("\n")
        assert [app.stdout.readline() for _ in range(2)] == ["True\n", "LEASE_LOST\n"]
        assert wait_until(lambda: emulation.count("cuIpcCloseMemHandle", app.pid), "one") == 1
        app.stdin.write("\n")
        wait_until(lambda: emulation.count("cuIpcCloseMemHandle", app.pid) == 2, "the other")
        app.stdin.write("\n")
    assert app.returncode == 0


@in_app("simple", needs=["torch"])
def test_torch_reads_and_writes_in_place(client):
    import torch

    simple, side = client.model("simple"), torch.cuda.Stream()
    row = torch.from_numpy(ROW).cuda()
    with simple.lease(memory="cuda") as io:
        torch.as_tensor(io["INPUT1"], device="cuda").fill_(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            torch.from_dlpack(io["INPUT0"]).copy_(row)
        assert torch.equal(torch.from_dlpack(io.infer(cuda_stream=side)["OUTPUT0"]), row + 1)
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        assert_add_sub(simple.infer({**PAIR, "INPUT0": row * 2}), ROW * 2)


@in_app(needs=["torch"])
def test_leases_expire_while_torch_captures_a_graph(socket):
    import torch

    client = tensorlease.connect(socket, pool_idle=1)
    total, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    total += 1
    with client.lease(4, memory="cuda") as lease:
        torch.from_dlpack(lease.array()).fill_(1)
    with torch.cuda.graph(graph):
        total += 1
        wait_until(lambda: not client.status().leases, "the idle lease to be given back")
    graph.replay()
    assert total.tolist() == [2] * 4


@in_app("simple", needs=["cupy"])
def test_cupy_reads_and_writes_in_place(client):
    import cupy

    simple = client.model("simple")
    with simple.lease(memory="cuda") as io, cupy.cuda.Stream(non_blocking=True) as side:
        cupy.asarray(io["INPUT0"]).set(ROW)
        cupy.from_dlpack(io["INPUT1"]).set(np.ones_like(ROW))
        result = io.infer(cuda_stream=side)
        assert_add_sub({name: cupy.asarray(array).get() for name, array in result.items()})
        assert_add_sub(simple.infer({**PAIR, "INPUT0": cupy.asarray(ROW * 2)}), ROW * 2)
