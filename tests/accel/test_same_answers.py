"""Every message and error, from all four clients, at both ends of the range of tritonclient."""

import sys

import pytest

from accel.app import MIB
from accel.running import DECLARED, compare, run_with
from cuda.conftest import cuda, daemon_pids, machine, upstreams  # noqa: F401
from support.paths import TRITON_ENVIRONMENT
from tensorlease.accel import _patching

# The oldest needs NumPy 1.
RELEASES = {
    "oldest": {"python": TRITON_ENVIRONMENT / "bin/python", "packages": ["tritonclient-oldest"]},
    "newest": {"python": sys.executable, "packages": ["tritonclient-newest"]},
}


@pytest.fixture(params=RELEASES)
def release(request):
    return RELEASES[request.param]


@pytest.fixture
def play(triton, daemon, release):
    def play(scenario, *models):
        triton.load(*models)
        triton.add_model("declared", DECLARED)
        addresses = triton.http_address, triton.grpc_address
        return compare(daemon, "-m", "accel.scenarios", scenario, *addresses, **release)

    return play


def test_the_releases_are_the_ends_of_the_range(daemon):
    code = "from importlib.metadata import version; print(version('tritonclient'))"
    found = [run_with(daemon, "-c", code, **each).stdout.split(".") for each in RELEASES.values()]
    assert [tuple(map(int, each[:2])) for each in found] == [_patching.OLDEST, _patching.NEWEST]


def test_inline_tensors_of_every_kind(play):
    types = ("bool", "uint8", "int16", "int64", "fp16", "fp32", "fp64", "bytes")
    models = ("image_sum", "simple", "ensemble", "versions", "moody", "classifier", "echo")
    report = play("inline", *models, *(f"identity_{each}" for each in types))
    assert report.misses == {}
    assert report.input_bytes > 80 * MIB
    assert report.output_bytes > 30 * MIB


def test_arrays_are_snapshots_going_in_and_the_callers_coming_out(play):
    report = play("ownership", "identity_uint8")
    assert report.misses == {}
    assert report.output_bytes > 90 * 600 * 600 * 4


def test_errors_and_their_statuses(play, triton):
    play("errors", "matrix", "repeat", "running_sums", "moody")
    failures = [each for each in triton.journal("matrix") if "fail" in each["parameters"]]
    assert len(failures) == 2 * 4 * 6, "a request that the model had failed was sent again"


def test_regions_made_by_hand(play):
    report = play("regions", "simple")
    assert list(report.misses) == [
        "a call went directly: it names regions that this process has not registered"
    ]


def test_a_detector_on_a_kept_region(play):
    report = play("detector", "detector")
    assert (report.requests, report.misses) == (20, {})


def test_sequences_with_numbers_and_text_for_ids(play):
    assert play("sequences", "running_sums", "adds_id", "adds_text_id").misses == {}


def test_requests_at_once_and_streams(play):
    report = play("concurrent", "moody", "running_sums", "repeat")
    assert all("unknown model" in why for why in report.misses)
    assert report.input_bytes == (4 * 2 + 2) * 6 * 600 * 600 * 4


def test_cuda_regions_made_by_hand(cuda):  # noqa: F811
    triton = cuda.triton
    triton.load("simple")
    arguments = "-m", "accel.scenarios", "cuda", triton.http_address, triton.grpc_address
    report = compare(cuda.daemon(), *arguments, env=cuda.env(), **RELEASES["newest"])
    assert (report.requests, report.misses) == (8, {})
