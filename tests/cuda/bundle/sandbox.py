"""Runs a command under the system-call filters of the daemon's unit, without systemd.

The filters are those that systemd.exec(5) describes. Usage: sandbox SETTING[,SETTING...] COMMAND...
"""

import ctypes
import errno
import mmap
import os
import re
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from support import ROOT

UNIT = "systemd/tensorlease.service"
CALLS_FILE = "allowed-system-calls"
"""In the bundle: what the unit's SystemCallFilter= allows."""
LIBRARY = "libseccomp.so.2"

ALLOW, REFUSE = 0x7FFF0000, 0x00050000
EQUAL, MASKED_EQUAL = 4, 7


class Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operation", ctypes.c_int),
        ("first", ctypes.c_uint64),
        ("second", ctypes.c_uint64),
    )


Rule = tuple[int, str, Comparison | None]


def _load(default: int, rules: list[Rule]) -> None:
    seccomp = ctypes.CDLL(f"{os.environ['BUNDLE']}/lib/{LIBRARY}")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(seccomp.seccomp_init(default))
    for action, call, comparison in rules:
        # The lists name calls of all architectures, and this one's have numbers from 0.
        if (number := seccomp.seccomp_syscall_resolve_name(call.encode())) >= 0:
            compared = (1, ctypes.byref(comparison)) if comparison else (0, None)
            if status := seccomp.seccomp_rule_add_array(context, action, number, *compared):
                raise OSError(-status, f"cannot filter {call}")
    if status := seccomp.seccomp_load(context):
        raise OSError(-status, "cannot load a seccomp filter")


def _filter_calls() -> None:
    calls = Path(os.environ["BUNDLE"], CALLS_FILE).read_text().split()
    _load(REFUSE | errno.EPERM, [(ALLOW, call, None) for call in calls])


def _deny_write_execute() -> None:
    both, execute = mmap.PROT_WRITE | mmap.PROT_EXEC, mmap.PROT_EXEC
    masks = {"mmap": both, "mprotect": execute, "pkey_mprotect": execute}
    refuse = REFUSE | errno.EPERM
    _load(ALLOW, [(refuse, call, Comparison(2, MASKED_EQUAL, m, m)) for call, m in masks.items()])


def _restrict_families() -> None:
    [names] = re.findall(r"(?m)^RestrictAddressFamilies=(.*)", (ROOT / UNIT).read_text())
    others = set(range(64)) - {getattr(socket, name) for name in names.split()}
    refuse = REFUSE | errno.EAFNOSUPPORT
    _load(ALLOW, [(refuse, "socket", Comparison(0, EQUAL, family)) for family in others])


# The first may forbid loading another filter, so they are applied from the last.
SETTINGS: dict[str, Callable[[], None]] = {
    "SystemCallFilter": _filter_calls,
    "MemoryDenyWriteExecute": _deny_write_execute,
    "RestrictAddressFamilies": _restrict_families,
}

if __name__ == "__main__":
    for setting in reversed(sys.argv[1].split(",")):
        SETTINGS[setting]()
    os.execvp(sys.argv[2], sys.argv[2:])
