"""The ways into the accelerator, and its way into children."""

import http.client
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from accel.running import ACCELERATOR, compare, reports_in, requests_of, run_with
from python_client.helpers import environment
from support import DEADLINE, ROOT

PROGRAMS = Path(__file__).parent / "programs"
SURROUNDINGS = """
import sys
print(__name__, sys.argv, sys.path, sys.flags, sys.warnoptions, "numpy" in sys.modules)
print(sys.modules["sitecustomize"].__file__)
sys.exit(3)
"""


@pytest.fixture(autouse=True)
def models(triton):
    triton.load("identity_uint8")


def python(daemon, *arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, env=environment(daemon), capture_output=True, text=True, **options
    )


@pytest.mark.parametrize("program", [["app.py"], ["-m", "app"], ["-c", SURROUNDINGS]])
def test_a_program_finds_itself_as_it_does_without(daemon, tmp_path, program):
    (tmp_path / "app.py").write_text(SURROUNDINGS)
    arguments = *program, "--report", "two words"
    plain = python(daemon, "-W", "error", "-O", *arguments, cwd=tmp_path)
    accelerated = python(
        daemon, "-W", "error", "-Om", "tensorlease.accel", *arguments, cwd=tmp_path
    )
    assert (plain.returncode, plain.stderr) == (3, "")
    assert (accelerated.returncode, accelerated.stdout, accelerated.stderr) == (3, plain.stdout, "")


@pytest.mark.parametrize(
    ("arguments", "words"), [([], "name a program"), (["--reprot", "app.py"], "no option --reprot")]
)
def test_bad_usage_is_explained(daemon, arguments, words):
    done = python(daemon, "-m", "tensorlease.accel", *arguments)
    assert done.returncode == 2
    assert words in done.stderr


def test_the_report_says_if_there_was_nothing_to_accelerate(daemon):
    assert "did not import tritonclient" in run_with(daemon, *ACCELERATOR, "-c", "pass").stderr


@pytest.mark.parametrize(("before", "after"), [(ACCELERATOR, ()), ((), ("install",))])
def test_children_inherit_it_forked_or_spawned(triton, daemon, before, after):
    done = run_with(daemon, *before, PROGRAMS / "workers.py", triton.http_address, *after)
    assert done.stdout.split() == ["100000"] * 5
    busy = [report for report in reports_in(done.stderr).values() if report.requests]
    assert [(each.requests, each.input_bytes) for each in busy] == [(1, 100_000)] * 5
    daemon.wait_until_empty()


@pytest.mark.parametrize("workers", ["sync", "gevent"])
def test_gunicorn(triton, daemon, workers):
    def get(value):
        connection = http.client.HTTPConnection(*listener.getsockname(), timeout=DEADLINE)
        connection.request("GET", f"/?{value}")
        return connection.getresponse().read().decode()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        gunicorn = ["gunicorn", f"--bind=fd://{listener.fileno()}", "--workers=2", "-k", workers]
        with subprocess.Popen(
            [sys.executable, "-m", "tensorlease.accel", "-m", *gunicorn, "--timeout=0", "web"],
            env=environment(daemon) | {"TRITON": triton.http_address},
            cwd=PROGRAMS,
            pass_fds=[listener.fileno()],
        ) as server:
            try:
                with ThreadPoolExecutor(4) as pool:
                    assert list(pool.map(get, range(20))) == [f"[{value}]" for value in range(20)]
            finally:
                server.terminate()
    assert requests_of(daemon) == 20
    daemon.wait_until_empty()


def test_the_manuals_example(triton, daemon):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/accelerator.md").read_text(), re.DOTALL)[
        1
    ]
    triton.load("image_sum")
    report = compare(daemon, "-c", code.replace("localhost:8000", triton.http_address))
    assert (report.requests, report.input_bytes) == (100, 622_080_000)
