"""Libraries from PyPI that are built on tritonclient, as they come."""

from pathlib import Path

import pytest

from accel.running import compare
from support.paths import TRITON_ENVIRONMENT

HERE = Path(__file__).parent


@pytest.fixture
def play(triton, daemon):
    def play(program, env=None):
        arguments = HERE / "programs" / program, triton.http_address, triton.grpc_address
        python, packages = TRITON_ENVIRONMENT / "bin/python", ["third-party", "opencv"]
        report = compare(daemon, *arguments, python=python, packages=packages, env=env)
        assert report.misses == {}
        return report

    return play


def test_ultralytics(triton, play, tmp_path):
    triton.add_model("yolo", HERE / "yolo")
    # Otherwise it calls its makers, installs packages and writes in the home folder.
    env = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}
    report = play("with_ultralytics.py", env | {"YOLO_VERBOSE": "false"})
    assert report.input_bytes == report.requests * 3 * 640 * 640 * 4
    assert report.output_bytes == (report.requests - 1) * 84 * 8400 * 4


def test_tritony(triton, play):
    triton.load("image_sum")
    assert play("with_tritony.py").input_bytes == 3 * 40 * 200 * 300 * 3


def test_pytriton(triton, play):
    triton.load("image_sum", "repeat")
    assert play("with_pytriton.py").input_bytes == 2 * (8 + 1 + 8) * 200 * 300 * 3
