"""The C++ client's GoogleTest cases, each in a process and against a daemon of its own."""

import subprocess

import pytest

from cpp_client.cases import Servant, cases_of, run_case

PROGRAM = "cpp_client_tests"
CASES = cases_of(PROGRAM)
WITHOUT_TRITON = [case for case in CASES if case.startswith("WithoutTriton.")]
WITH_SMALL_SHM = [case for case in CASES if case.startswith("WithSmallShm.")]
WITH_LIMITS = [case for case in CASES if case.startswith("WithLimits.")]
ORDINARY = [case for case in CASES if case not in WITHOUT_TRITON + WITH_SMALL_SHM + WITH_LIMITS]


@pytest.mark.parametrize("case", ORDINARY)
def test_case(case, daemon):
    run_case(PROGRAM, case, Servant(daemon))


@pytest.mark.parametrize("case", WITHOUT_TRITON)
def test_case_without_triton(case, make_daemon, make_triton):
    run_case(PROGRAM, case, Servant(make_daemon(make_triton(["echo"], start=False))))


@pytest.mark.parametrize("case", WITH_LIMITS)
def test_case_with_limits(case, make_daemon):
    limits = {"per_session": {"leases": 2, "memory": 3_000_000}}
    run_case(PROGRAM, case, Servant(make_daemon(config={"limits": limits})))


@pytest.mark.parametrize("case", WITH_SMALL_SHM)
def test_case_with_a_small_shm(case, make_daemon, make_triton):
    # The daemon takes three quarters of it, so a lease of 16 MiB is just too large.
    mount = 'mount -t tmpfs -o size=21m tmpfs /dev/shm && exec "$@"'
    private = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*private, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("this user cannot make a mount namespace")
    daemon = make_daemon(make_triton(start=False), wrapper=private)
    beside_it = ["nsenter", f"--target={daemon.pid}", "--mount"]
    run_case(PROGRAM, case, Servant(daemon), wrapper=beside_it)
