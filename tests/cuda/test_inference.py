"""Inference on GPU leases."""

import struct

import numpy as np
import pytest

from cuda.harness.client import (
    CUDA,
    HOST,
    MIB,
    SHAPE,
    TENSORS,
    Refused,
    laid_out,
    side_by_side,
    span,
)

STRINGS = [b"", b"ends in NUL\0", "grüße".encode(), b"x" * MIB]

on_both_routes = pytest.mark.parametrize("served", ["grpc", "http"], indirect=True)


def serialized(strings):
    return b"".join(struct.pack("<I", len(string)) + string for string in strings)


@pytest.fixture
def routed(request, stubs):
    """A client whose requests all reach Triton by the test's route, as is checked afterwards."""
    yield stubs
    counters = stubs.status().counters
    counts = {"grpc": counters.grpc_requests, "http": counters.http_requests}
    assert [route for route in counts if counts[route]] == [request.node.callspec.params["served"]]


@on_both_routes
def test_add_sub_on_four_leases(routed):
    routed.add_sub({name: span(routed.lease(64)) for name in TENSORS}, frames=3)
    assert routed.status().counters.registrations == 4


@on_both_routes
def test_add_sub_on_one_laid_out_lease(routed):
    response = routed.lease_layout("simple")
    slices = laid_out(response.layout)

    assert [lease.memory for lease in response.leases] == [CUDA]
    assert all(each.offset % 256 == 0 for each in slices.values())
    routed.add_sub(slices, frames=3)


@on_both_routes
def test_a_request_mixes_gpu_host_and_inline_tensors(routed):
    """By Write and Read, as a language without CUDA does."""
    on_gpu, on_host = span(routed.lease()), span(routed.lease(memory=HOST))
    first, second = np.arange(16, dtype=np.int32), np.full(16, 5, dtype=np.int32)
    routed.write(on_gpu, first.tobytes())

    total, difference = routed.call(
        "Infer",
        model="simple",
        inputs=[
            {"name": "INPUT0", "shape": SHAPE, "slice": on_gpu},
            {"name": "INPUT1", "shape": SHAPE, "data": second.tobytes()},
        ],
        outputs=[{"name": "OUTPUT0", "slice": on_host}, {"name": "OUTPUT1"}],
    ).outputs

    assert routed.read(total.slice) == (first + second).tobytes()
    assert difference.data == (first - second).tobytes()


@on_both_routes
def test_a_layout_spans_two_gpus_and_the_host(cuda, routed):
    second = cuda.devices[-1]
    response = routed.lease_layout(
        "simple",
        tensors=[
            {"name": "INPUT0", "placement": {"memory": CUDA, "device": second}},
            {"name": "OUTPUT1", "placement": {"memory": HOST}},
        ],
    )

    devices = {lease.id: lease.device for lease in response.leases}
    slices = laid_out(response.layout)
    first = cuda.devices[0]
    assert [devices[slices[name].lease_id] for name in TENSORS] == [second, first, first, ""]
    routed.add_sub(slices)


@on_both_routes
def test_strings_survive_on_the_gpu(cuda, routed):
    cuda.triton.load("strings")
    data = serialized(STRINGS)
    room = {"shape": [len(STRINGS)], "byte_size": len(data) + 100}
    bounds = [{"name": "INPUT0", **room}, {"name": "OUTPUT0", **room}]
    slices = laid_out(routed.lease_layout("strings", tensors=bounds).layout)
    routed.store(slices["INPUT0"], data)

    [output] = routed.call(
        "Infer",
        model="strings",
        inputs=[{"name": "INPUT0", "shape": room["shape"], "slice": slices["INPUT0"]}],
        outputs=[{"name": "OUTPUT0", "slice": slices["OUTPUT0"]}],
    ).outputs

    assert routed.load(output.slice) == data


def test_a_bad_length_prefix_on_the_gpu_never_reaches_triton(cuda, stubs):
    cuda.triton.load("strings")
    where = span(stubs.lease())
    stubs.store(where, serialized([b"good"]) + struct.pack("<I", 1000))

    with pytest.raises(Refused, match="TENSOR_MISMATCH.*INPUT0"):
        inputs = [{"name": "INPUT0", "shape": [2], "slice": where}]
        stubs.call("Infer", model="strings", inputs=inputs)
    assert not cuda.triton.journal("strings")


@on_both_routes
def test_an_output_on_the_gpu_is_the_next_requests_input(cuda, routed):
    cuda.triton.load("matrix")
    image = np.random.default_rng(0).random((480, 640), dtype=np.float32).tobytes()
    source, *targets = (span(routed.lease(), size=len(image)) for _ in range(3))
    routed.store(source, image)

    for target in targets:
        inputs = [{"name": "INPUT0", "shape": [480, 640], "slice": source}]
        outputs = [{"name": "OUTPUT0", "slice": target}]
        source = (
            routed.call("Infer", model="matrix", inputs=inputs, outputs=outputs).outputs[0].slice
        )

    assert source == targets[-1]
    assert routed.load(source) == image


@on_both_routes
def test_an_output_too_large_for_its_gpu_slice_says_what_it_needs(cuda, routed):
    cuda.triton.load("matrix")
    lease = routed.lease()

    with pytest.raises(Refused, match="OUTPUT_TOO_SMALL") as refusal:
        routed.call(
            "Infer",
            model="matrix",
            inputs=[{"name": "INPUT0", "shape": [8, 8], "slice": span(lease, 0, 256)}],
            outputs=[{"name": "OUTPUT0", "slice": span(lease, 256, 100)}],
        )
    assert refusal.value.error.needed_byte_size == 256


@pytest.mark.parametrize(
    ("client_sees", "daemon_sees", "triton_sees"),
    [([1, 0], [0, 1], [0, 1]), ([0, 1], [1, 0], [0, 1]), ([0, 1], [0, 1], [1, 0])],
    ids=["client", "daemon", "triton"],
)
def test_any_process_may_see_the_gpus_in_reverse(cuda, client_sees, daemon_sees, triton_sees):
    triton = cuda.triton_seeing(triton_sees)
    triton.load("simple")
    daemon = cuda.daemon(triton, visible=daemon_sees)
    client = cuda.client(daemon, visible=client_sees)

    for device in cuda.devices[:2]:
        lease = client.lease(device=device)
        assert lease.device == device
        client.add_sub(side_by_side(lease))


def test_ten_thousand_frames_open_one_handle(cuda, served, stubs):
    stubs.add_sub(laid_out(stubs.lease_layout("simple").layout), frames=10_000)

    assert stubs.status().counters.registrations == 1
    if cuda.emulation:
        assert cuda.emulation.count("cuIpcOpenMemHandle", cuda.triton.pid) == 1
        assert len(cuda.emulation.calls(pid=served.pid)) < 100, "the daemon called CUDA per frame"
