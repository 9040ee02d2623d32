"""The package outside this checkout, and on the oldest libraries that it supports."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from python_client.helpers import PACKAGE, readme_example, run, run_python
from support import DEADLINE
from support.paths import TRITON_ENVIRONMENT

HERE = Path(__file__).parent
LONG = 4 * DEADLINE


def test_the_generated_stubs_are_current(tmp_path):
    run(PACKAGE / "generate-stubs", tmp_path)
    fresh = {path.name: path.read_text() for path in tmp_path.glob("tensorlease/v1/*")}
    shipped = {path.name: path.read_text() for path in PACKAGE.glob("src/tensorlease/v1/*_pb2*")}
    assert fresh == shipped, "run client-stubs/python/generate-stubs"


def test_numpy_1_and_cpu_torch_work():
    files = [HERE / "test_arrays.py", HERE / "torch_checks.py"]
    command = [TRITON_ENVIRONMENT / "bin/python", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    assert "skipped" not in run(*command, *files, timeout=LONG).stdout


@pytest.mark.timeout(4 * LONG)  # Three of its steps download packages.
def test_the_wheel_runs_alone_and_beside_an_old_tritonclient(daemon, triton, tmp_path):
    triton.load("simple")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["TENSORLEASE_SOCKET"] = daemon.socket
    source = shutil.copytree(PACKAGE, tmp_path / "source")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source, timeout=LONG)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"tensorlease/py.typed", "tensorlease/v1/lane_pb2.pyi"} <= set(archive.namelist())

    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", wheel, env=env, timeout=LONG)
    installed = json.loads(run(*pip, "list", "--format=json", env=env).stdout)
    assert {package["name"] for package in installed} == {"tensorlease", "numpy", "protobuf"}
    answers = run(python, "-c", readme_example(), env=env).stdout
    assert "12 12" in answers

    oldest = ["tritonclient[grpc]==2.33.0", "protobuf==3.20.3"]
    run(*pip, "install", "--no-compile", wheel, *oldest, env=env, timeout=LONG)
    both = "import tritonclient.grpc\n" + readme_example()
    assert run(python, "-c", both, env=env).stdout == answers


def test_it_runs_beside_the_newest_tritonclient(daemon, triton):
    triton.load("simple")
    assert len(run_python(daemon, "-c", "import tritonclient.grpc\n" + readme_example())) == 4
