"""`./dev lint proto` lets the API grow, and fails when it breaks."""

import pytest

from support import ROOT

API = "proto/tensorlease/v1/tensorlease.proto"


def edit(checkout, old, new):
    text = (checkout / API).read_text()
    assert old in text
    (checkout / API).write_text(text.replace(old, new, 1))


def test_a_new_field_passes(checkout, dev):
    edit(checkout, "message Trim {}", "message Trim {\n  uint64 byte_size = 1;\n}")
    done = dev("lint", "proto")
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
def test_a_bad_change_fails(checkout, dev, old, new, linter):
    edit(checkout, old, new)
    done = dev("lint", "proto")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == f"dev: failed: {linter}"
    assert API in done.stdout


def test_a_breaking_change_cannot_be_frozen(checkout, dev):
    edit(checkout, "bool retryable = 5;", "bool retryable = 99;")
    assert dev("freeze-api").returncode == 1
    baseline = "proto/baseline.binpb"
    assert (checkout / baseline).read_bytes() == (ROOT / baseline).read_bytes()


def test_a_path_outside_the_checkout_does_not_pass(dev):
    done = dev("lint", ROOT / "proto")
    assert done.returncode == 1
    assert "outside this checkout" in done.stderr
