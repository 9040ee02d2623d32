"""A request's headers reach Triton, and can neither replace the daemon's nor add others."""

import pytest

from api.client import refused
from api.routes import every_route, lane_only

MODELS = ["echo", "sees_text_id", "repeat"]
ONE = {"INPUT0": [1]}


def tenant_of(result):
    return result.response.parameters["x-tenant"].string_value


@every_route
def test_a_header_reaches_triton_with_its_own_request_alone(client):
    assert tenant_of(client.infer("echo", ONE, headers={"X-Tenant": " blue: 1 "})) == "blue: 1"
    assert tenant_of(client.infer("echo", ONE)) == ""


@lane_only
def test_each_step_of_a_sequence_has_its_own_headers(client):
    tenants = ["blue", "blue", "red", "red", "blue"]
    steps = [
        client.start_infer(
            "sees_text_id",
            ONE,
            sequence={"text_id": "headers"},
            sequence_start=index == 0,
            sequence_end=index == len(tenants) - 1,
            headers={"x-tenant": tenant},
        )
        for index, tenant in enumerate(tenants)
    ]
    assert [tenant_of(client.finish(step)) for step in steps] == tenants


@lane_only
def test_a_stream_has_headers_too(client, triton):
    assert len(list(client.stream("repeat", {"COUNT": [1]}, headers={"x-tenant": "blue"}))) == 1
    assert triton.journal("repeat")[0]["parameters"]["x-tenant"] == "blue"


@lane_only
@pytest.mark.parametrize(
    ("headers", "mention"),
    [
        ({"x-tenant": "blue\r\nx-role: root"}, "one line"),
        ({"x-tenant": "bleu é"}, "printable ASCII"),
        ({"x-tenant\r\nx-role": "root"}, "only letters"),
        ({"": "blue"}, "only letters"),
        ({":path": "/"}, "only letters"),
        ({"Content-Length": "0"}, "use themselves"),
        ({"Inference-Header-Content-Length": "0"}, "use themselves"),
        ({"grpc-timeout": "1n"}, "use themselves"),
        ({"triton_grpc_error": "true"}, "the daemon's own"),
        ({"x-tenant": "blue", "X-TENANT": "red"}, "twice"),
    ],
)
def test_a_bad_header_is_refused(client, headers, mention):
    with refused("INVALID_REQUEST", mention):
        client.infer("echo", ONE, headers=headers)


@lane_only
def test_headers_are_limited(client):
    with refused("LIMIT_EXCEEDED", 4096):
        client.infer("echo", ONE, headers={"x-tenant": "b" * 4096})


@lane_only
def test_a_configured_header_cannot_be_replaced(connect, make_daemon, triton):
    config = {"upstream": {"headers": {"x-tenant": {"value": "ours"}}}}
    client = connect(make_daemon(triton, http=True, config=config))
    with refused("INVALID_REQUEST", "the daemon's own"):
        client.infer("echo", ONE, headers={"X-Tenant": "theirs"})
    assert tenant_of(client.infer("echo", ONE)) == "ours"
