"""What the log says of requests. tests/package has the journal's fields."""

import datetime
import json
import os
import re

import pytest

from api.client import refused
from api.tensors import strings
from service.reloading import reload
from service.traffic import FOUR, send_wrong_shapes
from support import wait_until

MODELS = ["slow", "strings"]
ODD = 'a "b"\\ {0} %s\n<3>forged\x1b[2J\x7f\x85\u2028\u202e é'


def request_lines(daemon):
    return re.findall(r"^\S+ \S+ (\w+): (request .*)$", daemon.log(), re.MULTILINE)


def test_debug_has_one_line_for_each_request_and_no_tensor(make_daemon, connect):
    daemon = make_daemon(config={"log_level": "debug"})
    client = connect(daemon, "cam")
    client.infer("strings", {"INPUT0": strings(b"patient-record")}, id="frame-7")
    send_wrong_shapes(client, 10)

    lines = wait_until(lambda: len(request_lines(daemon)) >= 11 and request_lines(daemon))
    assert re.fullmatch(
        r"request 'frame-7' to model 'strings' from session \d+ \('cam', pid \d+\): "
        r"answered after \w+",
        lines[0][1],
    )
    assert [level for level, _ in lines[:2]] == ["debug", "warning"]
    assert [bool(re.search("'slow'.*refused.*INPUT0", text)) for _, text in lines[1:]] == [
        True
    ] * 10
    assert "patient-record" not in daemon.log()


def test_a_flood_of_failures_takes_few_warnings_that_count_them_all(daemon, connect):
    client = connect(daemon)
    client.infer("slow", FOUR)
    for number in range(200):
        with refused("MODEL_UNAVAILABLE"):
            client.infer(f"made-up-{number}", FOUR)

    def warned_of():
        sums = re.findall(r"warning: (\d+) more requests? to unknown", daemon.log())
        return len(request_lines(daemon)) + sum(map(int, sums))

    wait_until(lambda: warned_of() == 200, "the sum")
    assert daemon.log().count("warning:") <= 1 + client.status().uptime_ms // 10_000
    assert "answered" not in daemon.log()


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_users_text_stays_text(make_daemon, connect, log_format):
    daemon = make_daemon(config={"log_level": "debug", "log_format": log_format})
    client = connect(daemon, ODD)
    with refused("MODEL_FAILED"):
        client.infer("slow", FOUR, id=ODD, parameters={"fail": ODD})
    with refused("MODEL_UNAVAILABLE"):
        client.infer(ODD, FOUR)
    client.status()  # A request may be answered just before it is logged.
    lines = daemon.log_path.read_bytes().decode().split("\n")[:-1]
    assert all(line.isprintable() and not line.startswith("<3>") for line in lines)
    assert sum("request" in line and "forged" in line for line in lines) == 2


def test_json_lines_have_fields_and_a_reload_turns_them_on(make_daemon, connect):
    daemon = make_daemon(config={})
    reload(daemon, {"log_format": "json"})
    client = connect(daemon, ODD)
    with refused("MODEL_FAILED"):
        client.infer("slow", FOUR, id=ODD, parameters={"fail": "on purpose"})
    client.status()  # A request may be answered just before it is logged.

    log = daemon.log()
    records = [json.loads(line) for line in log[log.index("{") :].splitlines()]
    assert "applied log_format" in records[0]["message"]
    (record,) = (record for record in records if "result" in record)
    now = datetime.datetime.now(datetime.UTC)
    assert abs(now - datetime.datetime.fromisoformat(record.pop("time"))).total_seconds() < 600
    assert "on purpose" in record.pop("message")
    assert record.pop("duration_us") > 0
    assert record == {
        "level": "warning",
        "model": "slow",
        "result": "model_failed",
        "reason": "MODEL_FAILED",
        "request_id": ODD,
        "session": ODD,
        "session_id": client.opened.session_id,
        "pid": os.getpid(),
        "uid": os.geteuid(),
    }
