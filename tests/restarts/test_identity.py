"""How the next daemon tells whether a client still lives. These tests need root."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from api.client import refused
from api.namespaces import with_own_pids
from api.users import ALICE, acting_as, needs_root
from api.wire import Refusal
from support import wait_until

pytestmark = needs_root


def test_a_process_that_has_a_dead_clients_pid_is_not_taken_for_it(daemon, mortal):
    process = mortal("idle")
    daemon.kill()
    process.kill()
    process.wait()

    command = [sys.executable, Path(__file__).with_name("take_pid.py"), str(process.pid)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as taker:
        answer = taker.stdout.readline().decode().strip()
        if answer in ("EPERM", "ENOSYS"):
            pytest.skip("this host lets no process choose its pid")
        assert answer == "taken"
        daemon.start()
        daemon.wait_until_empty()
        assert Path(f"/proc/{process.pid}").exists()


def test_a_client_that_has_exited_but_is_not_yet_reaped_is_dead(daemon, mortal):
    process = mortal("idle")
    daemon.kill()
    process.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    daemon.start()
    daemon.wait_until_empty()


def test_only_the_same_user_can_resume_a_session(client, daemon, resume):
    lease = client.lease()
    daemon.restart()
    os.chmod(daemon.lane, 0o666)
    with acting_as(ALICE), refused("SESSION_UNKNOWN"):
        resume(client)
    resume(client).assert_works(lease)


class TestADaemonThatCannotSeeItsClients:
    """It runs in a PID namespace of its own, as in a container."""

    @pytest.fixture
    def daemon(self, make_daemon, daemon_config):
        daemon = make_daemon(http=True, config=daemon_config, wrapper=with_own_pids("--mount-proc"))
        yield daemon
        self.signal_inside(daemon, signal.SIGTERM)

    @staticmethod
    def signal_inside(daemon, number):
        """`unshare` passes on no signal, but exits once the daemon has."""
        (inner,) = Path(f"/proc/{daemon.pid}/task/{daemon.pid}/children").read_text().split()
        os.kill(int(inner), number)
        wait_until(lambda: not daemon.running, "the daemon to exit")

    def restart(self, daemon):
        self.signal_inside(daemon, signal.SIGKILL)
        daemon.start()

    @pytest.mark.parametrize("daemon_config", [{"resume_grace": "10m"}])
    def test_lets_them_resume_within_the_grace_period(self, client, daemon, resume):
        lease = client.lease()
        client.infer("echo", **lease.io(1))
        assert client.session_status().pid == 0
        self.restart(daemon)

        client = resume(client)
        assert lease.holds_output(1)
        client.assert_works(lease)
        client.close()
        daemon.wait_until_empty()

    @pytest.mark.parametrize("daemon_config", [{"resume_grace": "500ms"}])
    def test_sweeps_those_that_do_not_and_keeps_those_that_do(self, daemon, connect, resume):
        # On a busy machine the period may pass before the punctual client has resumed.
        def restart_and_resume_one():
            punctual, late = connect(daemon), connect(daemon)
            punctual.lease(), late.lease()
            self.restart(daemon)
            try:
                return resume(punctual), late
            except Refusal as refusal:
                assert refusal.reason == "SESSION_UNKNOWN"
                return None

        punctual, late = wait_until(restart_and_resume_one)
        (kept,) = punctual.leases.values()
        wait_until(lambda: daemon.files() == [kept.path] and len(daemon.registrations()) == 1)
        assert punctual.status().uptime_ms >= 500
        with refused("SESSION_UNKNOWN"):
            resume(late)
        punctual.assert_works(kept)
