"""Real Tritons and daemons for tests, the demo and the benchmark, on the standard library."""

from support.daemon import Daemon
from support.gate import Gate
from support.paths import BUILD, ROOT, daemon_binary
from support.triton import Triton
from support.waiting import DEADLINE, wait_until

__all__ = ["BUILD", "DEADLINE", "ROOT", "Daemon", "Gate", "Triton", "daemon_binary", "wait_until"]
