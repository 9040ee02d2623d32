"""Real uids for tests to take on."""

import contextlib
import os

import pytest

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="changing uid needs root")

ALICE, BOB, DAEMON_USER, TRITON_USER = 61001, 61002, 61003, 61004
CLIENTS, ADMINS = 62001, 62002


@contextlib.contextmanager
def acting_as(uid, groups=(CLIENTS,), gid=None):
    saved_gid, saved_groups = os.getegid(), os.getgroups()
    os.setgroups(groups)
    os.setegid(gid or uid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(saved_gid)
        os.setgroups(saved_groups)
