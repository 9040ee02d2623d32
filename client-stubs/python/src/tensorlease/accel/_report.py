"""What the accelerator tells its user: a line when it stands aside, and a report at exit."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections import Counter

from tensorlease.accel._startup._tensorlease_hook import REPORT

_MOST_REASONS = 20


class _Totals:
    def __init__(self, *, is_due: bool) -> None:
        self.lock = threading.RLock()
        self.requests = self.small_requests = self.input_bytes = self.output_bytes = 0
        self.misses: Counter[str] = Counter()
        self.is_used = self.is_printed = False
        self.is_due = is_due
        """A forked child that makes no call has nothing to report."""


_totals = _Totals(is_due=True)
_said: set[str] = set()


def say_once(line: str) -> None:
    if line not in _said:
        _said.add(line)
        _write(line)


def count_accelerated(input_bytes: int, output_bytes: int) -> None:
    with _totals.lock:
        _totals.requests += 1
        _totals.input_bytes += input_bytes
        _totals.output_bytes += output_bytes
    _note_use()


def count_small() -> None:
    with _totals.lock:
        _totals.small_requests += 1
    _note_use()


def count_miss(what: str, why: str) -> None:
    with _totals.lock:
        # Errors quote sizes and names, so a long run could have reasons without end.
        miss = f"{what}: {why}"
        is_listed = miss in _totals.misses or len(_totals.misses) < _MOST_REASONS
        _totals.misses[miss if is_listed else f"{what}: other reasons"] += 1
    _note_use()


def _note_use() -> None:
    if not _totals.is_used:
        _totals.is_used = _totals.is_due = True
        # The workers that multiprocessing forks exit without running what `atexit` has.
        if workers := sys.modules.get("multiprocessing.util"):
            workers.Finalize(None, _print, exitpriority=0)


def _print() -> None:
    totals = _totals
    if REPORT in os.environ and totals.is_due and not totals.is_printed:
        totals.is_printed = True
        lines = [
            f"report of process {os.getpid()}",
            f"requests accelerated: {totals.requests:,}",
            f"requests too small to gain, sent directly: {totals.small_requests:,}",
            f"bytes spared the sockets: {totals.input_bytes:,} in, {totals.output_bytes:,} out",
            *(f"{count:,} x {miss}" for miss, count in totals.misses.most_common()),
        ]
        _write("\n  ".join(lines))


def _write(text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # There may be no stderr.
        sys.stderr.write(f"tensorlease.accel: {text}\n")
        sys.stderr.flush()


def _start_anew() -> None:
    global _totals
    _totals = _Totals(is_due=False)


atexit.register(_print)
os.register_at_fork(after_in_child=_start_anew)
