"""A copy of ./dev to try changes on."""

import os
import shutil
import subprocess

import pytest

from support import ROOT


@pytest.fixture
def checkout(tmp_path):
    """A repository with no history, no remote and no languages."""
    shutil.copy(ROOT / "dev", tmp_path)
    shutil.copytree(ROOT / "proto", tmp_path / "proto")
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for script in tmp_path.glob("scripts/languages/*.sh"):
        script.unlink()
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    return tmp_path


@pytest.fixture
def dev(checkout):
    def run(*arguments, require_languages=""):
        env = os.environ | {"TENSORLEASE_REQUIRE_LANGUAGES": require_languages}
        command = ["./dev", *arguments]
        return subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)

    return run
