"""`./dev lint proto` lets the API grow, and fails when it breaks."""

import shutil
import subprocess

import pytest

from support import ROOT

API = "proto/tensorlease/v1/tensorlease.proto"


@pytest.fixture
def checkout(tmp_path):
    """What the check needs, in a repository with no history and no remote."""
    shutil.copy(ROOT / "dev", tmp_path)
    for folder in ("proto", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    return tmp_path


def edit(checkout, old, new):
    text = (checkout / API).read_text()
    assert old in text
    (checkout / API).write_text(text.replace(old, new, 1))


def dev(checkout, *arguments):
    return subprocess.run(["./dev", *arguments], cwd=checkout, capture_output=True, text=True)


def test_a_new_field_passes(checkout):
    edit(checkout, "message Trim {}", "message Trim {\n  uint64 byte_size = 1;\n}")
    done = dev(checkout, "lint", "proto")
    assert done.returncode == 0, done


@pytest.mark.parametrize(
    ("old", "new", "linter"),
    [
        ("bool retryable = 5;", "bool retryable = 99;", "buf-breaking"),
        ("bool retryable = 5;", "string retryable = 5;", "buf-breaking"),
        ("  REASON_SLICE_BUSY = 14;\n", "  reserved 14;\n", "buf-breaking"),
        ("message Trim {}", "message Trim {\n  uint64 byteSize = 1;\n}", "buf"),
    ],
    ids=["renumbered", "retyped", "removed", "misnamed"],
)
def test_a_bad_change_fails(checkout, old, new, linter):
    edit(checkout, old, new)
    done = dev(checkout, "lint", "proto")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == f"dev: failed: {linter}"
    assert API in done.stdout


def test_a_breaking_change_cannot_be_frozen(checkout):
    edit(checkout, "bool retryable = 5;", "bool retryable = 99;")
    assert dev(checkout, "freeze-api").returncode == 1
    baseline = "proto/baseline.binpb"
    assert (checkout / baseline).read_bytes() == (ROOT / baseline).read_bytes()


def test_a_path_outside_the_checkout_does_not_pass(checkout):
    done = dev(checkout, "lint", ROOT / "proto")
    assert done.returncode == 1
    assert "outside this checkout" in done.stderr
