"""What a request can carry beside its tensors."""

import grpc
import pytest

from api.routes import every_route, grpc_only
from api.wire import Refusal
from support import wait_until

MODELS = ["slow"]

INPUTS = {"INPUT0": [1]}
TRACE = {
    "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
    "tracestate": "vendor=opaque,other=1",
}


@every_route
def test_the_id_reaches_the_model_and_is_echoed(client):
    for request_id in "frame-7", 'a "quoted" \\ é\n', "":
        result = client.infer("echo", INPUTS, id=request_id)
        assert result.response.id == result.parameters["seen_id"] == request_id


@every_route
def test_the_priority_reaches_the_model(client):
    for asked, seen in (1, 1), (3, 3), (0, 2), (2**64 - 1, 2):
        assert client.infer("echo", INPUTS, priority=asked).parameters["seen_priority"] == seen


@every_route
@pytest.mark.parametrize(
    "parameters",
    [
        {"yes": True, "no": False, "zero": 0, "least": -(2**63), "most": 2**63 - 1},
        {"empty": "", 'odd "key" é': 'odd \\ "text" 猫\t\x01', "digits": "12"},
        {"third": 1 / 3, "whole": 2.0, "tiny": 5e-324},
    ],
    ids=["integers", "texts", "doubles"],
)
def test_parameters_keep_their_type_and_value_both_ways(client, parameters):
    returned = client.infer("echo", INPUTS, parameters=parameters).parameters
    assert {name: repr(returned[name]) for name in parameters} == {
        name: repr(value) for name, value in parameters.items()
    }
    assert set(returned) - set(parameters) == {"seen_id", "seen_priority"}


@every_route
def test_the_trace_context_reaches_triton_for_that_request_alone(client):
    assert TRACE.items() <= client.infer("echo", INPUTS, **TRACE).parameters.items()
    assert not TRACE.keys() & client.infer("echo", INPUTS).parameters.keys()


@grpc_only
def test_the_trace_context_may_be_grpc_headers(client):
    call = client.wire.start("Infer", client.request("echo", INPUTS), metadata=tuple(TRACE.items()))
    assert TRACE.items() <= client.finish(call).parameters.items()


@every_route
def test_the_longest_timeouts_do_not_wrap_around(client):
    for forever in 2**63 - 1, 2**64 - 1:
        fields = {"timeout_us": forever, "queue_timeout_us": forever}
        result = client.infer("slow", {"INPUT0": [1] * 4}, parameters={"delay_ms": 5}, **fields)
        assert "OUTPUT0" in result


@grpc_only
def test_a_grpc_deadline_works_as_a_timeout(client, gate):
    lease = client.lease()
    client.infer("slow", **lease.io(1))
    request = client.request("slow", **lease.io(2), parameters=gate.parameters, number=1)

    def expires_after_it_was_sent():
        # Either the client's timer or the daemon's may be the first.
        with pytest.raises((grpc.RpcError, Refusal), match=r"DEADLINE_EXCEEDED|^TIMEOUT"):
            client.wire.start("Infer", request, deadline=1).result()
        return client.sent_upstream() == 2

    wait_until(expires_after_it_was_sent)
    gate.wait_for_arrival()
    assert client.lease_status(lease).pins == 2
    gate.open()
    wait_until(lambda: client.lease_status(lease).pins == 0)
    assert lease.holds_output(2)
