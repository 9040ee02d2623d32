"""What must hold under every engine. Each engine's file imports these tests."""

import os
import signal

import pytest

from cluster.stack import region_list, status

SIDECARS = ["triton", "tensorlease"]


def test_doctor_finds_no_fault_and_the_region_list_takes_the_key(stack):
    assert "only for those who have its header" in stack.run_in("tensorlease", "tensorlease doctor")
    assert all(status(daemon)["upstream"]["http_in_use"] for daemon in stack.pids("tensorlease"))
    for triton in stack.pids("triton"):
        assert "restricted" in region_list(triton, "a guess")["error"]


def test_each_container_has_its_user(stack):
    for container, uid in stack.USERS.items():
        assert {os.stat(f"/proc/{pid}").st_uid for pid in stack.pids(container)} == {uid}


def test_the_metrics_of_both_can_be_scraped_from_outside(stack):
    hosts = stack.metrics_hosts()
    assert len(hosts) == stack.counts["triton"]
    for host in hosts:
        assert "nv_inference_count{" in stack.node.run(f"curl --silent {host}:8002/metrics")
        assert "tensorlease_" in stack.node.run(f"curl --silent {host}:9464/metrics")


def test_a_lease_that_is_too_large_is_refused_with_advice_that_applies(stack):
    script = "import tensorlease; tensorlease.connect().lease(3 << 30)"
    assert stack.SIZE_SETTING in stack.run_in("app", f"python3 -c '{script}' 2>&1 || true")


@pytest.mark.parametrize("container", SIDECARS)
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_it_is_restarted_and_the_programs_keep_their_leases(stack, container, fault):
    apps = stack.pids("app")
    others = {name: stack.pids(name) for name in SIDECARS if name != container}
    victim = stack.pids(container)[0]
    elsewhere = set(apps) - set(stack.pids("app", victim))
    errors = {app: stack.report(app)["errors"] for app in elsewhere}

    os.kill(victim, fault)
    stack.wait(lambda: victim not in stack.pids(container), f"{container} to be ended")
    stack.wait_for_answers()

    assert stack.pids("app") == apps
    assert {name: stack.pids(name) for name in others} == others
    assert {app: stack.report(app)["errors"] for app in elsewhere} == errors


def test_a_killed_program_is_restarted_and_loses_its_leases(stack):
    sidecars = [stack.pids(name) for name in SIDECARS]
    victim = stack.pids("app")[0]
    os.kill(victim, signal.SIGKILL)
    stack.wait(lambda: victim not in stack.pids("app"), "the program to end")
    stack.assert_sound()
    assert [stack.pids(name) for name in SIDECARS] == sidecars


def test_a_hung_program_keeps_its_leases_and_holds_no_one_up(stack):
    victim, other = apps = stack.pids("app")
    enough = stack.report(other)["right"] + 200
    os.kill(victim, signal.SIGSTOP)
    stack.wait(lambda: stack.report(other)["right"] >= enough, "the other to get answers")
    for daemon in stack.pids("tensorlease"):
        stack.assert_no_lease_is_left(daemon)
    os.kill(victim, signal.SIGCONT)
    stack.wait_for_answers()
    assert stack.pids("app") == apps
