"""Scrapes of a real daemon, and the alert rules, checked by Prometheus's own tool."""

import contextlib
import http.client
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from api.client import MIB, refused
from service.reloading import reload
from support import DEADLINE, ROOT, wait_until
from support.process import reserve_port
from support.repository import identity_config

MODELS = ["slow"]
ALERTS = ROOT / "config/alerts.yaml"


def promtool(*arguments, text=None):
    program = Path(sys.executable).with_name("promtool")
    result = subprocess.run([program, *arguments], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def start_scrape(address, path="/metrics"):
    connection = http.client.HTTPConnection(address, timeout=DEADLINE)
    connection.request("GET", path)
    return contextlib.closing(connection)


def scrape(address):
    with start_scrape(address) as connection:
        response = connection.getresponse()
        assert response.status == 200
        return response.read().decode()


def samples(address):
    lines = re.findall(r"^tensorlease_(.*) (\S+)$", scrape(address), re.MULTILINE)
    return {name: float(value) for name, value in lines}


def names_in(text):
    return set(re.findall(r"\btensorlease_(\w+?)(?:_bucket|_sum|_count)?\b", text))


@pytest.fixture
def daemon(make_daemon, address):
    limits = {"total": {"memory": "4MiB"}}
    return make_daemon(http=True, config={"metrics": {"address": address}, "limits": limits})


def listening_ports(daemon):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    own = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in daemon.descriptors()]
    return [int(row[1].partition(":")[2], 16) for row in own]


def test_no_port_is_open_unless_it_is_asked_for(make_daemon, daemon, address):
    assert listening_ports(daemon) == [int(address.partition(":")[2])]
    assert listening_ports(make_daemon()) == []


def test_a_scrape_tells_what_clients_did(daemon, connect, address):
    client = connect(daemon, "private-name")
    lease = client.lease(MIB)
    for _ in range(3):
        client.assert_works(lease)
    client.infer("slow", {"INPUT0": [1] * 4}, parameters={"delay_ms": 50})
    with refused("MODEL_FAILED"):
        client.infer("slow", {"INPUT0": [1] * 4}, parameters={"fail": "on purpose"})
    with refused("OUT_OF_MEMORY"):
        client.lease(8 * MIB)
    reload(daemon, "typo: 1")

    found = samples(address)
    expected = {
        "sessions": 1,
        "leases": 1,
        "warnings": 1,
        "upstream_ready": 1,
        "upstream_problem": 0,
        'upstream_requests_total{route="http"}': 5,
        'memory_limit_bytes{memory="host"}': 4 * MIB,
        'memory_leased_bytes{memory="host"}': MIB,
        'refused_leases_total{memory="host"}': 1,
        'model_requests_total{model="echo"}': 3,
        'model_failures_total{model="echo"}': 0,
        'model_failures_total{model="slow"}': 1,
        'requests_total{model="echo",result="answered"}': 3,
        'requests_total{model="slow",result="model_failed"}': 1,
        'requests_in_flight{model="slow"}': 0,
        'model_daemon_seconds_count{model="echo"}': 3,
        'model_upstream_seconds_bucket{model="slow",le="0.0001"}': 0,
        'model_upstream_seconds_bucket{model="slow",le="+Inf"}': 2,
    }
    assert {name: found.get(name) for name in expected} == expected
    assert 0.05 <= found['model_upstream_seconds_sum{model="slow"}'] < DEADLINE
    assert "private-name" not in scrape(address)


def test_promtool_accepts_a_scrape_and_the_manual_and_rules_match_it(daemon, connect, address):
    connect(daemon).assert_works()
    text = scrape(address)
    promtool("check", "metrics", text=text)
    assert names_in((ROOT / "docs/metrics.md").read_text()) == names_in(text)
    assert set() < names_in(ALERTS.read_text()) <= names_in(text)


def test_models_that_do_not_exist_make_no_labels(daemon, connect, address):
    client = connect(daemon)
    before = samples(address).keys()
    for name in "absent", 'odd"\\\nname':
        with refused("MODEL_UNAVAILABLE"):
            client.infer(name, {"INPUT0": [1]})
    assert samples(address).keys() == before
    assert samples(address)['requests_total{model="",result="refused"}'] == 2


def test_a_models_name_stays_text_in_its_label(make_triton, make_daemon, connect, address):
    triton = make_triton()
    name = 'quoted"back\\slash'
    triton.repository.write(name, identity_config("INT32"))
    client = connect(make_daemon(triton, config={"metrics": {"address": address}}))
    client.call("LoadModel", model=name)
    client.infer(name, {"INPUT0": [1]})
    promtool("check", "metrics", text=scrape(address))
    assert samples(address)[r'model_requests_total{model="quoted\"back\\slash"}'] == 1


def test_a_missing_triton_shows(make_daemon, address):
    with reserve_port() as port:
        make_daemon(f"127.0.0.1:{port.getsockname()[1]}", config={"metrics": {"address": address}})
        wait_until(lambda: samples(address)["upstream_problem"], "the first probe to fail")
        assert samples(address)["upstream_ready"] == 0


@pytest.mark.usefixtures("daemon")
@pytest.mark.parametrize("path", ["/", "/etc/passwd", "/log"])
def test_nothing_else_is_served(address, path):
    with start_scrape(address, path) as connection:
        assert connection.getresponse().status == 404


def test_peers_that_say_nothing_or_too_much_are_dropped_and_stop_no_scrape(daemon, address):
    host, _, port = address.partition(":")
    with contextlib.ExitStack() as stack:
        peers = [
            stack.enter_context(socket.create_connection((host, port), DEADLINE)) for _ in range(40)
        ]
        assert samples(address)["upstream_ready"] == 1
        assert peers[0].recv(1) == b""
        with contextlib.suppress(ConnectionError):
            peers[-1].sendall(b"GET /metrics" + bytes(MIB))
            assert peers[-1].recv(1) == b""
    assert daemon.run("health").returncode == 0


def test_a_port_in_use_stops_the_start(daemon, make_daemon, address):
    second = make_daemon(config={"metrics": {"address": address}}, start=False)
    second.launch()
    assert second.wait() == 1
    assert f"cannot serve metrics on {address}" in second.log()
    assert "Address already in use" in second.log()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_scrapers_keep_the_daemon_neither_from_ending_nor_from_its_port(daemon, address, number):
    host, _, port = address.partition(":")
    with contextlib.ExitStack() as stack:
        stack.enter_context(socket.create_connection((host, port)))
        for _ in range(8):
            stack.enter_context(start_scrape(address))
        daemon.restart(number)
        assert samples(address)["upstream_ready"] == 1


def test_the_rules_are_valid_and_fire_when_they_should():
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yaml"))
