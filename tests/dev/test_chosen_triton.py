"""TENSORLEASE_TRITON chooses the Triton that tests run."""

import pytest

from support import Triton
from support.triton import WHEEL_VERSION, installed_wheel, triton_version


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORLEASE_TRITON", str(tmp_path))
    triton_version.cache_clear()
    yield tmp_path
    triton_version.cache_clear()


def test_the_server_in_that_folder_is_run_and_asked_for_its_version(folder):
    server = folder / "bin/tritonserver"
    server.parent.mkdir()
    server.write_text(f'#!/bin/sh\nexec "{installed_wheel()}/bin/tritonserver" --id=chosen "$@"\n')
    server.chmod(0o755)
    assert triton_version() == WHEEL_VERSION
    with Triton(["echo"]) as triton:
        assert triton.call("")["name"] == "chosen"


def test_a_folder_without_a_server_is_named(folder):
    with pytest.raises(RuntimeError, match=f"{folder}, which has no program bin/tritonserver"):
        triton_version()
