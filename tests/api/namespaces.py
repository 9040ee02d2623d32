"""Prefixes that run a command in namespaces of its own. Where they cannot, the test is skipped."""

import subprocess

import pytest

SHM_OF = "mount -t tmpfs -o size={} tmpfs /dev/shm"


def unshared(*flags):
    wrapper = ["unshare", *flags]
    if subprocess.run([*wrapper, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip(f"this user cannot run {' '.join(wrapper)}")
    return wrapper


def with_own_mounts(*commands):
    return [*unshared("--mount"), "sh", "-c", " && ".join([*commands, 'exec "$@"']), "sh"]


def with_own_pids(*flags):
    """The command becomes process 1, and is killed when the wrapper is."""
    return unshared("--pid", "--fork", "--kill-child", *flags)
