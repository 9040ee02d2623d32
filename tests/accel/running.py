"""Runs a program with the accelerator or without, and reads its report."""

import re
import sys
from typing import NamedTuple

from python_client.helpers import environment, run
from support import DEADLINE, wait_until
from support.paths import CACHE

ACCELERATOR = ("-m", "tensorlease.accel", "--report")
DECLARED = """
    backend: "echo"
    input { name: "INPUT0" data_type: TYPE_FP32 dims: [-1, 600] }
    output { name: "OUTPUT0" data_type: TYPE_FP32 dims: [600, 600] }
"""


class Report(NamedTuple):
    requests: int
    small_requests: int
    input_bytes: int
    output_bytes: int
    misses: dict


def reports_in(text):
    """By process id."""
    found = {}
    for pid, body in re.findall(r"tensorlease\.accel: report of process (\d+)((?:\n  .*)+)", text):
        requests, small, sizes, *misses = body.strip().splitlines()
        numbers = [
            int(each.replace(",", "")) for each in re.findall(r"\d[\d,]*", requests + small + sizes)
        ]
        counted = (line.strip().split(" x ", 1) for line in misses)
        found[int(pid)] = Report(*numbers, {why: int(count) for count, why in counted})
    return found


def run_with(daemon, *arguments, python=sys.executable, packages=(), env=None):
    """`packages` are folders of the cache, which go before Python's own."""
    variables = environment(daemon) | (env or {})
    variables["PYTHONPATH"] += "".join(f":{CACHE / folder}" for folder in packages)
    return run(python, *arguments, env=variables, timeout=2 * DEADLINE)


def compare(daemon, *arguments, **options):
    """Checks that a program prints the same with the accelerator, and returns its report."""
    plain = run_with(daemon, *arguments, **options)
    assert requests_of(daemon) == 0
    # The program may have unregistered all regions, and the URL's proof needs one of the daemon's.
    wait_until(lambda: daemon.triton.registrations(daemon.region_prefix), "the daemon's region")
    daemon.wait_for_upstream()
    accelerated = run_with(daemon, *ACCELERATOR, *arguments, **options)
    assert plain.stdout
    lines = zip(plain.stdout.splitlines(), accelerated.stdout.splitlines(), strict=False)
    differences = [f"without: {one}\nwith:    {other}" for one, other in lines if one != other]
    assert not differences, "\n".join(differences)
    assert accelerated.stdout == plain.stdout
    assert "untouched" not in accelerated.stderr
    assert accelerated.stderr.count("Traceback") == plain.stderr.count("Traceback")
    [report] = reports_in(accelerated.stderr).values()
    assert requests_of(daemon) > 0
    daemon.wait_until_empty()
    return report


def requests_of(daemon):
    """How many inferences the daemon has sent to Triton."""
    counters = daemon.status()["counters"]
    return sum(counters[f"{route}_requests"] for route in ("grpc", "http", "stream"))


def address_for(kind, triton):
    return triton.http_address if kind.startswith("http") else triton.grpc_address
