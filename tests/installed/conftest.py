"""Fixtures for installing a client outside the checkout. scripts/languages/README.md lists them."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from conformance.languages import environment_of, output_of
from support import ROOT

# Seconds. A package manager may have to download and compile everything.
LONG = 900


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(2 * LONG))


class Clone(NamedTuple):
    path: Path
    url: str
    commit: str


class Project:
    """A user's folder, with a language's tools."""

    def __init__(self, language, path):
        self.path = path
        self.output = output_of(language)
        self._environment = environment_of(language)
        self._environment.pop("PYTHONPATH", None)
        path.mkdir()

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def run(self, *command, env=None, cwd=None):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.path / (cwd or ""),
            env=self._environment | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=LONG,
        )
        assert done.returncode == 0, f"{done.args} failed:\n{done.stdout}\n{done.stderr}"
        return done.stdout


def git(folder, *arguments):
    return subprocess.check_output(["git", "-C", folder, *arguments], text=True)


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    path = tmp_path_factory.mktemp("clone") / "tensorlease"
    listed = git(ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in set(listed.split("\0")[:-1]):
        if os.path.lexists(ROOT / name):
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, path / name, follow_symlinks=False)
    git(path, "init", "--quiet", "--initial-branch=main")
    git(path, "add", "--force", ".")
    anyone = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
    git(
        path, *anyone, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "-m", "The working tree"
    )
    return Clone(path, path.as_uri(), git(path, "rev-parse", "HEAD").strip())


@pytest.fixture
def outside(tmp_path):
    return lambda language: Project(language, tmp_path / language)
