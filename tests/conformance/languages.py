"""The six languages: whether each has its toolchain here, and how to start its driver."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import BUILD, ROOT
from support.paths import CACHE

SCRIPTS = ROOT / "scripts/languages"
LANGUAGES = ["python", "cpp", *sorted(script.stem for script in SCRIPTS.glob("*.sh"))]


def output_of(language):
    return ROOT / "build/languages" / language


def environment_of(language):
    """The environment of a language's tools. If they are missing, skips the test, or fails it."""
    missing, environment = _ask_script(language)
    if missing:
        give_up(f"{language} needs {missing}")
    return dict(environment)


def give_up(why):
    """Skips a test for want of a tool, unless that is forbidden, as it is in CI."""
    if os.environ.get("TENSORLEASE_REQUIRE_LANGUAGES"):
        pytest.fail(f"{why}, and $TENSORLEASE_REQUIRE_LANGUAGES forbids skipping it")
    pytest.skip(why)


def driver_command(language):
    if language == "python":
        script = Path(__file__).parent / "drivers/python/driver.py"
        return ["env", f"PYTHONPATH={ROOT / 'client-stubs/python/src'}", sys.executable, script]
    folder = BUILD / "tests/conformance" if language == "cpp" else output_of(language)
    assert (folder / "driver").exists(), (
        f"no driver in {folder}: ./dev test client-stubs/{language}"
    )
    return [folder / "driver"]


@functools.cache
def _ask_script(language):
    script = SCRIPTS / f"{language}.sh"
    if not script.exists():
        return "", os.environ
    ask = f"source \"$0\"; {language}_environment; {language}_missing; printf '\\0'; env -0"
    known = {"root": ROOT, "output": output_of(language), "TENSORLEASE_CACHE": CACHE}
    answer = subprocess.check_output(
        ["bash", "-euo", "pipefail", "-c", ask, script], cwd=ROOT, env=os.environ | known
    )
    missing, *variables = os.fsdecode(answer).split("\0")[:-1]
    return missing.strip(), dict(variable.split("=", 1) for variable in variables)
