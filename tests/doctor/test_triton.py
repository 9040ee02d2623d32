"""Faults of Triton's set-up. Doctor with a daemon, doctor alone, status and a lease all agree."""

import contextlib
import os
import signal

import pytest

from api.namespaces import SHM_OF, with_own_mounts
from contract.fake_triton import FakeTriton
from doctor.report import DOWN, STRANGER, WELL, doctor, first_lease_error, needs_root
from support import wait_until
from support.process import as_user, reserve_port


def agreed_diagnosis(make_daemon, vacant, address, step):
    """Gives the diagnosis, and the daemon that made it."""
    daemon = make_daemon(address)
    diagnosis = doctor(daemon.socket).only_fault(step)
    assert doctor(vacant, "--upstream", address).only_fault(step) == diagnosis
    assert daemon.run("status").stdout.startswith(f"DEGRADED  {diagnosis}\n")
    assert daemon.run("health", "--ready").stdout == f"not ready: {diagnosis}\n"
    assert diagnosis in daemon.log()
    return diagnosis, daemon


def test_all_is_well_and_nothing_is_left(daemon):
    report = doctor(daemon.socket)
    assert (report.status, report.marked("FAIL")) == (WELL, {})
    steps = "socket daemon lane triton access http lease mapping registration"
    assert " ".join(report.marked("ok")) == steps
    daemon.wait_until_empty()
    status = daemon.status()
    assert (status["counters"]["registrations"], status["upstream"]["problem"]) == (1, "")


def test_without_a_daemon_it_tries_triton_itself(triton, vacant, folder):
    report = doctor(
        vacant, "--upstream", triton.grpc_address, "--upstream-http", triton.http_address
    )
    assert report.status == DOWN
    assert "not running" in report.only_fault("socket")
    assert " ".join(report.marked("ok")) == "folder memory settings triton access http"
    assert not triton.registrations("tensorlease.doctor-")
    assert not list(folder.iterdir())


def test_without_a_daemon_it_leaves_no_file_in_dev_shm(triton, vacant):
    then_list = ["sh", "-c", '"$@"; echo "left: [$(ls /dev/shm)]"', "sh"]
    wrapper = [*with_own_mounts(SHM_OF.format("1g")), *then_list]
    report = doctor(vacant, "--upstream", triton.grpc_address, wrapper=wrapper)
    assert "does not see" in report.marked("FAIL")["access"]
    assert "left: []" in report.text


def test_triton_with_a_dev_shm_of_its_own(wrapped_triton, make_daemon, vacant):
    address = wrapped_triton(with_own_mounts(SHM_OF.format("1g"))).grpc_address
    diagnosis, daemon = agreed_diagnosis(make_daemon, vacant, address, "access")
    assert diagnosis.startswith("Triton does not see the daemon's /dev/shm. Share it: --ipc")
    assert diagnosis in first_lease_error(daemon)


@needs_root
def test_triton_under_a_uid_that_has_no_access(wrapped_triton, make_daemon, vacant):
    # It may read anything, since its files may lie in root's home, but write only as that user.
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    triton = wrapped_triton([*as_user(STRANGER), *reading])
    diagnosis, daemon = agreed_diagnosis(make_daemon, vacant, triton.grpc_address, "access")
    assert diagnosis.startswith("Triton's user may not open the daemon's files")
    assert diagnosis in first_lease_error(daemon)
    assert doctor(daemon.socket).marked("note")["access"].endswith(f"--upstream-user {STRANGER}")

    # Telling the two causes apart costs Triton no region and no descriptor.
    daemon.stop()
    assert not triton.registrations()
    descriptors = f"/proc/{triton.pid}/fd"
    opened = [os.path.realpath(f"{descriptors}/{number}") for number in os.listdir(descriptors)]
    assert not [path for path in opened if "probe" in path]

    cured = make_daemon(triton, config={"upstream": {"user": STRANGER}})
    assert doctor(cured.socket).status == WELL


def test_a_new_triton_without_allow_client_shm(triton, make_daemon, vacant):
    with contextlib.closing(FakeTriton(triton.grpc_address, "2.68.0")) as fake:
        diagnosis, daemon = agreed_diagnosis(make_daemon, vacant, fake.grpc_address, "access")
        assert "start it with --allow-client-shm=true. Or set upstream.copy_fallback" in diagnosis
        assert diagnosis in first_lease_error(daemon)
        daemon.stop()


def test_copying_is_no_fault(make_daemon):
    apart = with_own_mounts(SHM_OF.format("1g"))
    daemon = make_daemon(wrapper=apart, config={"upstream": {"copy_fallback": True}})
    report = doctor(daemon.socket, wrapper=["nsenter", "--mount", f"--target={daemon.pid}"])
    assert report.status == WELL
    assert report.marked("note")["access"].startswith("tensors are copied, because Triton does not")
    assert "copy_fallback" not in report.text
    assert daemon.run("health", "--ready").returncode == 0
    assert "\ncopying   0 B so far, because Triton does not see" in daemon.run("status").stdout
    assert "will be refused" not in daemon.log()


def test_a_triton_that_is_too_old_is_a_fault_but_ready(triton, make_daemon):
    with contextlib.closing(FakeTriton(triton.grpc_address, "2.49.0")) as fake:
        daemon = make_daemon(fake.grpc_address)
        assert "Upgrade Triton" in doctor(daemon.socket).only_fault("version")
        assert daemon.run("health", "--ready").returncode == 0
        daemon.stop()


def test_the_http_port_given_for_grpc(triton, make_daemon, vacant):
    diagnosis, daemon = agreed_diagnosis(make_daemon, vacant, triton.http_address, "triton")
    assert "speaks HTTP/1, not gRPC. Give Triton's gRPC port" in diagnosis
    assert diagnosis in daemon.run("models").stderr


def test_the_grpc_port_given_for_http(triton, make_daemon):
    daemon = make_daemon(http=triton.grpc_address)
    assert f"{triton.grpc_address} is not used" in doctor(daemon.socket).only_fault("http")


def test_no_triton(make_daemon, vacant):
    with reserve_port() as port:
        address = f"127.0.0.1:{port.getsockname()[1]}"
        diagnosis, _ = agreed_diagnosis(make_daemon, vacant, address, "triton")
    assert "nothing listens there. Start Triton" in diagnosis


def test_a_triton_that_hangs(triton, daemon):
    triton.send_signal(signal.SIGSTOP)
    try:
        health = daemon.run("health", "--ready")
        wait_until(lambda: not daemon.status()["upstream"]["ready"], "the daemon to give up")
        report = doctor(daemon.socket)
    finally:
        triton.send_signal(signal.SIGCONT)
    assert health.returncode == 1
    assert "it does not answer. It is stopped or overloaded" in report.only_fault("triton")


@pytest.mark.parametrize("group", ["shared-memory", "inference", "model-config"])
def test_a_missing_header(make_triton, make_daemon, vacant, group):
    triton = make_triton(args=[f"--grpc-restricted-protocol={group}:admin=sesame"])
    diagnosis, _ = agreed_diagnosis(make_daemon, vacant, triton.grpc_address, "access")
    assert "'triton-grpc-protocol-admin'. Add it, with its value, to upstream.headers" in diagnosis


def test_an_open_region_list_is_named_with_the_flags_that_close_it(triton, daemon, vacant):
    report = doctor(daemon.socket)
    advice = report.marked("note")["privacy"]
    assert f"region list is open on {triton.grpc_address} and {triton.http_address}," in advice
    assert "--grpc-restricted-protocol=shared-memory:KEY=VALUE" in advice
    assert "--http-restricted-api=shared-memory:KEY=VALUE" in advice
    ports = ["--upstream", triton.grpc_address, "--upstream-http", triton.http_address]
    assert doctor(vacant, *ports).marked("note")["privacy"] == advice


@pytest.mark.parametrize("still_open", ["grpc", "http", None])
def test_each_ports_region_list_is_tried_without_the_daemons_headers(
    make_triton, make_daemon, still_open
):
    flags = {"grpc": "--grpc-restricted-protocol", "http": "--http-restricted-api"}
    triton = make_triton(
        args=[f"{flags[port]}=shared-memory:key=sesame" for port in flags if port != still_open]
    )
    config = {"upstream": {"headers": {"triton-grpc-protocol-key": "sesame", "key": "sesame"}}}
    daemon = make_daemon(triton.grpc_address, http=triton.http_address, config=config)
    report = doctor(daemon.socket, "--config", daemon.directory / "config.yaml")
    assert (report.status, "http" in report.marked("ok")) == (WELL, True)
    if still_open:
        address = getattr(triton, f"{still_open}_address")
        assert f"region list is open on {address}," in report.marked("note")["privacy"]
    else:
        assert "privacy" not in report.marked("note")
        grpc_only = make_daemon(triton.grpc_address, config=config)
        assert "HTTP port is not known" in doctor(grpc_only.socket).marked("note")["privacy"]
