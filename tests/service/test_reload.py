"""SIGHUP, and the warnings that the settings earn."""

import signal

import pytest

from api.client import MIB, SECOND_US, refused
from api.namespaces import SHM_OF, with_own_mounts
from service.reloading import hang_up, reload, rewrite
from support import wait_until

MODELS = ["slow"]


def total(**quota):
    return {"limits": {"total": quota}}


def host_limit(client):
    return client.status().memory[0].limit_bytes


def test_a_lower_limit_refuses_new_leases_and_keeps_the_old(make_daemon, connect):
    daemon = make_daemon(config=total(memory="8MiB"))
    client = connect(daemon)
    lease = client.lease(2 * MIB)
    assert reload(daemon, total(memory="1MiB")).endswith("applied limits.total.memory")
    assert host_limit(client) == MIB
    with refused("OUT_OF_MEMORY", "limits.total.memory is 1 MiB"):
        client.lease()
    client.assert_works(lease)
    status = client.status()
    assert not status.warnings
    assert any("applied limits.total.memory" in event.text for event in status.events)


def test_a_higher_limit_serves_a_lease_that_waits(make_daemon, connect):
    daemon = make_daemon(config=total(memory="1MiB"))
    client = connect(daemon)
    client.lease(MIB)
    waiting = client.start("Lease", byte_size=MIB, wait_us=600 * SECOND_US)
    wait_until(lambda: client.status().memory[0].waiting, "the lease to wait")
    reload(daemon, total(memory="2MiB"))
    client.assert_works(client.map(waiting.result().leases[0]))


def test_a_limit_that_is_removed_goes_back_to_its_default(make_daemon, connect):
    daemon = make_daemon(config={})
    client = connect(daemon, "camera")
    default = host_limit(client)
    reload(daemon, {"limits": {"total": {"memory": "1M"}, "sessions": {"camera": {"leases": 0}}}})
    with refused("QUOTA_EXCEEDED", "limits.sessions.camera.leases"):
        client.lease()
    reload(daemon, "")
    assert host_limit(client) == default
    client.assert_works()


def test_a_models_queue_is_reloaded(make_daemon, connect, gate):
    daemon = make_daemon(config={})
    client = connect(daemon)
    client.hold(gate, "slow", {"INPUT0": [1] * 4})
    reload(daemon, {"models": {"slow": {"max_in_flight": 1, "max_queued": 0}}})
    with refused("OVERLOADED", "max_queued"):
        client.infer("slow", {"INPUT0": [1] * 4})


def test_the_log_level_is_reloaded(make_daemon):
    daemon = make_daemon(config={"log_level": "error"})
    assert daemon.log() == ""
    assert reload(daemon, {"log_level": "info"}).endswith("applied log_level")


def test_flags_still_override_the_file(make_daemon):
    daemon = make_daemon(config={}, start=False)
    daemon.arguments += ["--log-level", "info"]
    daemon.start()
    changed = {"log_level": "error", "upstream": {"address": "127.0.0.1:1"}}
    assert reload(daemon, changed).endswith("nothing to apply")
    assert not daemon.status().get("warnings")


def test_a_bad_file_changes_nothing_and_is_a_warning_until_it_is_mended(make_daemon, connect):
    daemon = make_daemon(config=total(memory="8MiB"))
    client = connect(daemon)
    verdict = reload(daemon, "limits:\n  total:\n    memory: 1MiB\n    leses: 1\n")
    assert "config.yaml:4: limits.total: unknown key 'leses'. Did you mean 'leases'?" in verdict
    assert (client.status().warnings, host_limit(client)) == ([verdict], 8 * MIB)

    (daemon.directory / "config.yaml").unlink()
    assert "No such file" in hang_up(daemon)
    assert (len(client.status().warnings), host_limit(client)) == (1, 8 * MIB)

    reload(daemon, total(memory="4MiB"))
    assert (client.status().warnings, host_limit(client)) == ([], 4 * MIB)


def test_keys_that_need_a_restart_are_named_and_the_rest_applied(make_daemon, connect, tmp_path):
    token = tmp_path / "token"
    token.write_text("first-secret")
    config = {"upstream": {"headers": {"authorization": {"file": str(token)}}}}
    daemon = make_daemon(config=config)
    client = connect(daemon)
    token.write_text("second-secret")
    reload(daemon, config | {"admin_group": 7} | total(memory="4MiB"))
    warning = "restart the daemon to apply admin_group, upstream.headers.authorization.file"
    assert (client.status().warnings, host_limit(client)) == ([warning], 4 * MIB)
    assert warning in daemon.log()
    assert "-secret" not in daemon.log()

    token.write_text("first-secret")
    reload(daemon, config)
    assert not client.status().warnings


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
def test_settings_from_a_pipe_are_not_lost(make_daemon, connect, name):
    piped = ["bash", "-c", 'exec "$@" < <(echo "limits: {total: {memory: 8MiB}}")', "bash"]
    daemon = make_daemon(wrapper=piped, start=False)
    daemon.arguments += ["--config", name]
    assert "cannot be read again" in hang_up(daemon.start())
    assert host_limit(connect(daemon)) == 8 * MIB


def test_a_daemon_with_no_file_survives_a_hang_up(make_daemon):
    assert hang_up(make_daemon()).endswith("nothing to apply")


def test_the_last_of_many_reloads_counts(make_daemon, connect):
    daemon = make_daemon(config={})
    client = connect(daemon)
    for size in range(1, 33):
        rewrite(daemon, total(memory=size * MIB))
        daemon.send_signal(signal.SIGHUP)
    wait_until(lambda: host_limit(client) == 32 * MIB, "the last limit")
    client.assert_works()
    assert host_limit(client) == 32 * MIB


def test_a_limit_may_be_part_of_dev_shm_and_more_than_all_is_a_warning(make_daemon, connect):
    own_shm = with_own_mounts(SHM_OF.format("512m"))
    daemon = make_daemon(config=total(memory="25%"), wrapper=own_shm, start=False)
    client = connect(daemon.start(wait_for_upstream=False))
    assert (client.status().warnings, host_limit(client)) == ([], 128 * MIB)

    reload(daemon, total(memory="1GiB"))
    (warning,) = client.status().warnings
    assert "/dev/shm" in warning
    assert "512 MiB" in warning
    assert warning in daemon.log()
