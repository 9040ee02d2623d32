"""Whoever can reach Triton's ports, but not list its regions, cannot name a lease there."""

import http.client
import json
import os
import re
import resource
from contextlib import closing
from pathlib import Path

import pytest

from api.client import MIB, refused
from api.routes import lane_only
from support import DEADLINE, Triton, wait_until
from support.paths import SHM
from support.process import reserve_port
from support.triton import TritonError

pytestmark = lane_only

FLAGS = [
    "--grpc-restricted-protocol=shared-memory:key=sesame",
    "--http-restricted-api=shared-memory:key=sesame",
]
HEADERS = {"triton-grpc-protocol-key": "sesame", "key": "sesame"}


def get(address, path):
    with closing(http.client.HTTPConnection(address, timeout=DEADLINE)) as connection:
        connection.request("GET", path, headers=HEADERS)
        return connection.getresponse().read().decode()


def names_in(triton):
    regions = json.loads(get(triton.http_address, "/v2/systemsharedmemory/status"))
    return {region["key"].lstrip("/"): region["name"] for region in regions}


def read_through(triton, name):
    where = {"shared_memory_region": name, "shared_memory_byte_size": 16}
    tensor = {"name": "INPUT0", "datatype": "INT32", "shape": [4], "parameters": where}
    return triton.call("models/echo/infer", {"inputs": [tensor]})["outputs"][0]["data"]


@pytest.fixture(scope="module")
def restricted():
    with Triton(["echo"], args=FLAGS) as server:
        yield server


@pytest.fixture
def metrics_address():
    with reserve_port() as port:
        yield f"127.0.0.1:{port.getsockname()[1]}"


@pytest.fixture
def daemon(make_daemon, restricted, metrics_address):
    config = {
        "log_level": "debug",
        "upstream": {"headers": HEADERS},
        "metrics": {"address": metrics_address},
    }
    daemon = make_daemon(restricted.grpc_address, http=restricted.http_address, config=config)
    wait_until(lambda: daemon.status()["upstream"].get("http_in_use"), "the HTTP route")
    return daemon


def test_a_name_cannot_be_worked_out_from_dev_shm(client, restricted):
    lease = client.lease()
    client.infer("echo", **lease.io(42))
    with pytest.raises(TritonError, match="restricted"):
        restricted.registrations()
    for guess in lease.path.name, *(f"{lease.path.name}.{number}" for number in range(10)):
        with pytest.raises(TritonError, match="Unable to find shared memory region"):
            read_through(restricted, guess)

    # The name is all that is missing.
    assert read_through(restricted, names_in(restricted)[lease.path.name]) == [42] * 4
    counters = client.status().counters
    assert (counters.http_requests, counters.grpc_requests) == (1, 0)


def test_each_registration_has_a_secret_that_is_shown_nowhere(
    connect, daemon, restricted, metrics_address
):
    client = connect(daemon)
    leases = [client.lease() for _ in range(3)]
    names = set(names_in(restricted).values())
    daemon.restart()
    client = connect(daemon, session=False).resume(client)
    for lease in leases:
        client.assert_works(lease)
    names |= set(names_in(restricted).values())

    secrets = {name.rpartition(".")[2] for name in names}
    assert len(secrets) == 8, "three leases and a canary, for each daemon"
    # Counting on from a random start would change only the last digits.
    assert len({secret[:12] for secret in secrets}) == 8
    shown = [
        json.dumps(daemon.status()),
        daemon.run("doctor").stdout,
        daemon.log(),
        get(metrics_address, "/metrics"),
        " ".join(os.listdir(SHM)),
    ]
    assert not [secret for secret in secrets if secret in "".join(shown)]


def test_a_name_in_tritons_own_words_is_passed_on_without_its_secret(
    make_triton, make_daemon, connect
):
    triton = make_triton()
    client = connect(make_daemon(triton))
    pages = int(Path(f"/proc/{triton.pid}/statm").read_text().split()[0])
    room = pages * resource.getpagesize() + 40 * MIB
    resource.prlimit(triton.pid, resource.RLIMIT_AS, (room, resource.RLIM_INFINITY))
    with refused("REGISTRATION_FAILED") as error:
        client.lease(200 * MIB)
    for text in error.message, error.upstream_message:
        assert re.search(r"region 'tensorlease\.\w+\.\w+\.1': unable to process", text)
