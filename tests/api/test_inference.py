"""Where tensors may lie, and which way requests go."""

import numpy as np
import pytest

from api.client import KIB, MIB
from api.routes import every_route, lane_only
from api.tensors import assert_same, inline
from support.repository import identity_config
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["simple", "moody", "detector", "box_sums", "identity_uint8", "identity_int32"]

FIRST = np.arange(16, dtype=np.int32)[None]
SECOND = np.full((1, 16), 100, np.int32)


def routes_taken(client):
    counters = client.status().counters
    return {"grpc": counters.grpc_requests, "http": counters.http_requests}


@every_route
def test_requests_go_out_by_the_port_that_was_configured(client, http):
    client.assert_works()
    client.infer("echo", {"INPUT0": [1]})
    assert routes_taken(client) == ({"grpc": 0, "http": 2} if http else {"grpc": 2, "http": 0})
    assert client.status().upstream.http_in_use == http


def test_doubles_and_large_inline_inputs_go_out_by_grpc(client):
    client.infer("identity_uint8", {"INPUT0": np.zeros(256 * KIB, np.uint8)})
    assert routes_taken(client) == {"grpc": 0, "http": 1}
    client.infer("identity_uint8", {"INPUT0": np.zeros(256 * KIB + 1, np.uint8)})
    client.infer("echo", {"INPUT0": [1]}, parameters={"threshold": 0.1})
    assert routes_taken(client) == {"grpc": 2, "http": 1}


@every_route
def test_any_tensor_may_be_inline_or_in_any_lease(client):
    leases = [client.lease() for _ in range(4)]
    for leased in range(16):
        first, second = FIRST + leased, SECOND * leased
        inputs = [
            leases[0].put("INPUT0", first) if leased & 1 else inline("INPUT0", first),
            leases[1].put("INPUT1", second, 4032) if leased & 2 else inline("INPUT1", second),
        ]
        outputs = [
            leases[2].room("OUTPUT0") if leased & 4 else "OUTPUT0",
            leases[3].room("OUTPUT1", 128) if leased & 8 else "OUTPUT1",
        ]
        result = client.infer("simple", inputs, outputs)
        assert_same(result["OUTPUT0"], first + second)
        assert_same(result["OUTPUT1"], first - second)
        assert result.tensors["OUTPUT0"].HasField("slice") == bool(leased & 4)
        assert result.tensors["OUTPUT1"].HasField("slice") == bool(leased & 8)


@every_route
def test_a_response_names_its_model_and_the_exact_slice(client):
    lease = client.lease()
    lease.memory[:] = b"\xee" * len(lease.memory)
    result = client.infer("echo", {"INPUT0": [7, 8]}, [lease.room("OUTPUT0", 128, 1000)])
    assert (result.response.model, result.response.version) == ("echo", "1")
    assert result.tensors["OUTPUT0"].slice == lease.slice(128, 8)
    assert set(lease.memory[:128] + lease.memory[136:]) == {0xEE}


@every_route
def test_two_inputs_may_be_one_slice_and_need_no_type(client):
    first = client.lease().put("INPUT0", FIRST)
    second = pb.Tensor(name="INPUT1", shape=first.shape, slice=first.slice)
    assert_same(client.infer("simple", [first, second])["OUTPUT0"], 2 * FIRST)


@every_route
@pytest.mark.parametrize("names", [[], ["OUTPUT1"], ["OUTPUT1", "OUTPUT0"]], ids=str)
def test_outputs_come_in_the_order_requested_or_else_the_models(client, names):
    result = client.infer("simple", {"INPUT0": FIRST, "INPUT1": SECOND}, names)
    assert list(result) == (names or ["OUTPUT0", "OUTPUT1"])
    assert_same(result["OUTPUT1"], FIRST - SECOND)


@every_route
def test_an_output_that_is_left_out_is_absent(client):
    lease = client.lease()
    for outputs in [], ["ODD", "OUTPUT0"], [lease.room("ODD", 0, 4), lease.room("OUTPUT0", 64)]:
        assert_same(client.infer("moody", {"INPUT0": [3]}, outputs)["ODD"], [3])
        result = client.infer("moody", {"INPUT0": [4]}, outputs)
        assert list(result) == ["OUTPUT0"]
        assert_same(result["OUTPUT0"], [4])


@every_route
def test_one_models_output_is_the_next_ones_input(client):
    lease = client.lease()
    boxes = client.infer("detector", {"COUNT": [3]}, [lease.room("BOXES")]).tensors["BOXES"]
    assert_same(client.infer("box_sums", [boxes])["SUMS"], np.array([6, 22, 38], np.float32))


@every_route
def test_large_tensors_pass_inline_and_through_a_lease(client):
    frame = np.random.default_rng(0).integers(0, 256, 6 * MIB, np.uint8)
    lease = client.lease(12 * MIB)
    room = lease.room("OUTPUT0", 6 * MIB)
    assert_same(
        client.infer("identity_uint8", [lease.put("INPUT0", frame)], [room])["OUTPUT0"], frame
    )
    assert_same(client.infer("identity_uint8", {"INPUT0": frame}, session="")["OUTPUT0"], frame)


@every_route
def test_many_requests_in_flight_each_get_their_own_answer(client):
    lease = client.lease(128 * 200)
    calls = [client.start_infer("identity_int32", **lease.io(n, 128 * n)) for n in range(200)]
    for n, call in enumerate(calls):
        assert_same(client.finish(call)["OUTPUT0"], [n] * 4)


@lane_only
def test_ten_thousand_frames_take_one_call_each_and_one_registration(client):
    lease = client.lease()
    for frame in range(10_000):
        client.start_infer("echo", **lease.io(frame)).result()
        assert lease.holds_output(frame)
    assert client.status().counters.registrations == 1
    assert client.sent_upstream() == 10_000
    assert client.session_status().calls == 1 + 10_000


def test_a_models_name_may_need_escaping_in_a_url(other, triton):
    name = "naïve model?#%2f"
    triton.repository.write(name, identity_config("INT32"))
    other.call("LoadModel", model=name)
    assert other.infer(name, {"INPUT0": [1]}).response.model == name
