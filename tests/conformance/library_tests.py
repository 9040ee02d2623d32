"""Fixtures for the tests that a client library has in its own language, if they need a daemon."""

import pytest

from conformance.test_gpu import machine, triton
from support import ROOT

__all__ = ["daemon", "machine", "surroundings", "triton"]

MODELS = ["slow", "running_sum", "running_sums"]
MODELS += ["identity_bool", "identity_uint8", "identity_int32"]
IN_SEQUENCES = """sequence_batching {
  max_sequence_idle_microseconds: 3600000000
  oldest { max_candidate_sequences: 4 }
}"""


@pytest.fixture
def daemon(machine, triton, make_daemon):
    """It has emulated GPUs, and room for 64 MiB."""
    triton.load(*MODELS)
    if not triton.is_loaded("repeat_in_sequence"):
        repeat = (ROOT / "tests/models/repeat/config.pbtxt").read_text()
        triton.add_model("repeat_in_sequence", repeat + IN_SEQUENCES)
    config = {"limits": {"total": {"memory": "64MiB"}}}
    return make_daemon(triton, env=machine.env(), config=config)


@pytest.fixture
def surroundings(triton, daemon, tmp_path):
    """The variables that name the daemon's socket, and a closed gate."""
    # gRPC takes the path as part of a URL.
    socket = tmp_path / "a b%20#?"
    socket.symlink_to(daemon.socket)
    yield {"TENSORLEASE_SOCKET": socket, "GATE": triton.gate().path}
    triton.open_gates()
    daemon.wait_until_empty()
