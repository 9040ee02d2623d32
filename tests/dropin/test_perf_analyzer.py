"""NVIDIA's load generator, a C++ program, runs through the daemon unchanged."""

import csv
import subprocess

import pytest

from support import DEADLINE, wait_until
from support.paths import CACHE

MODELS = ["simple", "running_sums"]
PROGRAM = CACHE / "perf-analyzer/bin/perf_analyzer"
CUDA_RUNTIME = CACHE / "cuda/nvidia/cuda_runtime/lib"
REQUESTS = 40


def successes(triton, model):
    (statistics,) = triton.call(f"models/{model}/stats")["model_stats"]
    return statistics["inference_stats"]["success"]["count"]


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("simple", ["--shared-memory=system"]),
        ("simple", ["--shared-memory=system", "--async", "--streaming"]),
        ("running_sums", ["--shared-memory=system", "--input-data=zero", "--sequence-length=5"]),
        ("simple", ["--async"]),
    ],
    ids=["unary", "streaming", "sequences", "inline"],
)
def test_perf_analyzer(daemon, triton, tmp_path, model, flags):
    report = tmp_path / "report.csv"
    target = ["-i", "grpc", "-u", daemon.target, "-m", model, "-f", report]
    before = successes(triton, model)
    done = subprocess.run(
        [PROGRAM, *target, "--concurrency-range=2", f"--request-count={REQUESTS}", *flags],
        env={"LD_LIBRARY_PATH": str(CUDA_RUNTIME)},
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    (row,) = csv.DictReader(report.read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0
    wait_until(lambda: successes(triton, model) >= before + REQUESTS, "Triton to count them all")
    daemon.wait_until_empty()
