"""Lets a program that is told to stop unwind, so that it ends the servers it started."""

import signal
import sys
from types import FrameType, TracebackType

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def exit_on_signals() -> None:
    for number in SIGNALS:
        signal.signal(number, _exit)


def _exit(number: int, _frame: FrameType | None) -> None:
    for other in SIGNALS:
        signal.signal(other, signal.SIG_IGN)  # A second Ctrl-C must not cut the clean-up short.

    def report(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        # Python's own `threading.Event.wait` turns an exit at the wrong instant into this.
        if str(error) == "release unlocked lock":
            sys.exit(128 + number)
        sys.__excepthook__(kind, error, trace)

    sys.excepthook = report
    sys.exit(128 + number)
