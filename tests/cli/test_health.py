import signal
import socket

import pytest

import tensorlease

YES, NOT_READY, DOWN = 0, 1, 2


def answers(daemon):
    return [daemon.run("health", *flags).returncode for flags in (["--live"], ["--ready"], [])]


def test_a_working_daemon_is_live_and_ready(daemon):
    assert answers(daemon) == [YES, YES, YES]
    assert daemon.run("health", "--live").stdout == "live\n"
    assert daemon.run("health", "--ready").stdout == "ready\n"


def test_without_triton_it_is_live_but_not_ready(make_daemon, no_triton):
    assert answers(make_daemon(no_triton)) == [YES, NOT_READY, NOT_READY]


def test_neither_full_quotas_nor_a_wrong_http_port_fail_a_probe(make_daemon, no_triton):
    limits = {"total": {"memory": "1MiB", "sessions": 1}}
    daemon = make_daemon(http=no_triton, config={"limits": limits})
    with tensorlease.connect(socket=daemon.socket) as client, client.lease(1 << 20):
        with pytest.raises(tensorlease.Error):
            client.lease(1 << 20)
        assert answers(daemon) == [YES, YES, YES]


def test_a_stopped_daemon_is_not_live(make_daemon, no_triton):
    daemon = make_daemon(no_triton)
    daemon.send_signal(signal.SIGSTOP)
    try:
        assert answers(daemon) == [DOWN, DOWN, DOWN]
    finally:
        daemon.send_signal(signal.SIGCONT)


def test_a_socket_that_only_listens_is_not_live(run, tmp_path, monkeypatch):
    """So it is when systemd holds the socket of a daemon that cannot start."""
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("held.sock")
        listener.listen()
        result = run("health", "--live", "--timeout", "200ms", socket="held.sock")
    assert (result.returncode, result.stdout) == (DOWN, "")
    assert "does not answer: it is stuck, overloaded or failing to start" in result.stderr
