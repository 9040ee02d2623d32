"""The pod of deploy/kubernetes, whose containers share only /dev/shm and the socket's folder."""

import json
import os
import signal
from pathlib import Path

import pytest

from containers.manifests import image_instructions, kustomized
from containers.pod import Pod, Sidecar, only_child
from package.load import Load
from support import wait_until

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="making containers needs root")

DAEMON = "tensorlease"
ONE_MODEL = ["--model-control-mode=explicit", "--load-model=identity_int32"]


@pytest.fixture(scope="module")
def pod():
    with Pod(kustomized("base")) as pod:
        yield pod


@pytest.fixture(scope="module")
def triton(pod):
    with Sidecar(pod, "triton", pod.containers["triton"]["args"] + ONE_MODEL) as sidecar:
        yield sidecar


@pytest.fixture
def daemon(pod, triton):
    image = image_instructions()
    with Sidecar(pod, DAEMON, image["ENTRYPOINT"] + image["CMD"]) as sidecar:
        wait_until(lambda: pod.passes(DAEMON, "readinessProbe"), "the daemon to be ready")
        yield sidecar
        print(sidecar.log())
        sidecar.end(signal.SIGINT)


@pytest.fixture
def app(pod, daemon):
    load = Load(pod.command("app", ["python3", "/opt/tests/worker.py"]))
    yield load
    load.close()


def status(pod):
    return json.loads(pod.run(DAEMON, "tensorlease", "status", "--json").stdout)


def test_a_program_infers_through_leases_across_three_containers(pod, triton, daemon, app):
    app.assert_undisturbed()
    assert status(pod)["upstream"]["http_in_use"]
    doctor = pod.run(DAEMON, "tensorlease", "doctor")
    assert doctor.returncode == 0, doctor.stdout

    processes = [only_child(pid) for pid in (triton.pid, daemon.pid, app.process.pid)]
    for kind in ("pid", "mnt"):
        assert len({os.readlink(f"/proc/{pid}/ns/{kind}") for pid in [*processes, "self"]}) == 4
    assert [os.stat(f"/proc/{pid}").st_uid for pid in processes] == [1000, 10001, 10002]


def test_the_metrics_are_on_the_port_that_the_manifest_names(pod, daemon):
    (port,) = pod.containers[DAEMON]["ports"]
    url = f"http://127.0.0.1:{port['containerPort']}/metrics"
    assert "tensorlease_" in pod.run("app", "curl", "--silent", url).stdout


def test_sigterm_hands_the_leases_to_the_next_container(daemon, app):
    assert daemon.end(signal.SIGTERM) == 0
    daemon.start()
    app.assert_undisturbed()


def test_leases_outlive_a_killed_daemon(daemon, app):
    daemon.end(signal.SIGKILL)
    daemon.start()
    app.assert_undisturbed(errors_allowed=1)


def test_a_killed_program_leaves_nothing(pod, app):
    files = [pod.volumes["shm"] / Path(lease).name for lease in app.leases]
    assert all(file.exists() for file in files)
    os.kill(only_child(app.process.pid), signal.SIGKILL)
    wait_until(lambda: not any(file.exists() for file in files), "its files to go")
    wait_until(lambda: not status(pod).get("sessions"), "its session to go")


def test_without_triton_the_daemon_is_live_but_not_ready(pod, triton, daemon, app):
    triton.end(signal.SIGKILL)
    wait_until(lambda: not pod.passes(DAEMON, "readinessProbe"), "the probe to fail")
    assert pod.passes(DAEMON, "livenessProbe")

    triton.start()
    wait_until(lambda: pod.passes(DAEMON, "readinessProbe"), "the probe to pass")
    app.assert_undisturbed(errors_allowed=len(app.report()["errors"]))
