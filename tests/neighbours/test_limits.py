"""The stated limits hold on every call that takes a name or a list, and names stay plain text."""

import numpy as np

from api.client import MIB, refused
from api.routes import lane_only
from api.tensors import assert_same
from support.repository import identity_config

LONG = "n" * 1025
BEYOND = {
    "Ready": {"model": LONG},
    "DescribeModel": {"model": LONG},
    "GetModelStatistics": {"model": LONG},
    "LoadModel": {"model": LONG},
    "UnloadModel": {"model": LONG},
    "GetTraceSettings": {"model": LONG},
    "UpdateTraceSettings": {"model": LONG},
    "EndSequence": {"model": LONG, "sequence": {"id": 1}},
    "Infer": {"model": "echo", "id": LONG},
    "Lease": {"byte_size": 1, "placement": {"device": LONG}},
    "PlanLayout of a model": {"layout": {"model": LONG}},
    "PlanLayout of a tensor": {"layout": {"model": "echo", "tensors": [{"name": LONG}]}},
    "PlanLayout of a shape": {
        "layout": {"model": "echo", "tensors": [{"name": "INPUT0", "shape": [1] * 33}]}
    },
    "PlanLayout of tensors": {
        "layout": {"model": "echo", "tensors": [{"name": str(n)} for n in range(1025)]}
    },
    "PlanLayout of outputs": {
        "layout": {"model": "echo", "outputs": [f"o{n}" for n in range(1025)]}
    },
}
# Each with how it must be printed.
HOSTILE = {
    "\r\n2030-01-01 00:00:00.000 error: forged": r"\x0d\x0a2030-01-01 00:00:00.000 error: forged",
    "\x1b]0;title\x07\x7f": r"\x1b]0;title\x07\x7f",
    "\x9b2J\u202e\u2028": r"\u009b2J\u202e\u2028",
    '{} {0} %s %n "é" $(x)': '{} {0} %s %n "é" $(x)',
}


@lane_only
def test_every_call_is_refused_beyond_a_limit_without_asking_triton(
    make_triton, make_daemon, connect, subtests
):
    client = connect(make_daemon(make_triton(start=False)))
    for case, fields in BEYOND.items():
        with subtests.test(case), refused("LIMIT_EXCEEDED", 32 if "shape" in case else 1024):
            client.call(case.split()[0], **fields)


@lane_only
def test_a_tensor_of_32_dimensions_is_served(client, triton):
    model = triton.add_model("deep", identity_config("INT32", [1] * 31 + [2]))
    values = np.array([3, 4], np.int32).reshape([1] * 31 + [2])
    assert_same(client.infer(model, {"INPUT0": values})["OUTPUT0"], values)
    triton.unload(model)


def test_a_request_just_below_64_mib_is_served(client):
    values = np.arange(16 * MIB - 256, dtype=np.int32)
    assert_same(client.infer("echo", {"INPUT0": values})["OUTPUT0"], values)


@lane_only
def test_hostile_names_stay_plain_text_in_the_log_and_in_status(make_daemon, connect):
    daemon = make_daemon(config={"log_level": "debug"})
    clients = [connect(daemon, name) for name in HOSTILE]
    leases = [client.lease() for client in clients]
    screen = daemon.run("status").stdout
    assert [session["name"] for session in daemon.status()["sessions"]] == list(HOSTILE)
    for client, lease in zip(clients, leases, strict=True):
        client.call("Revoke", lease_id=lease.id)
        client.call("Revoke", session_id=client.opened.session_id)
    daemon.wait_until_empty()

    for text in screen, daemon.log_path.read_bytes().decode():
        assert all(line.isprintable() for line in text.split("\n"))
        assert "\n2030" not in text
        for printed in HOSTILE.values():
            assert printed in text
