"""deploy/Dockerfile and deploy/compose.yaml, under Docker."""

from cluster import images
from cluster.compose import Compose
from cluster.node import ADDRESS
from cluster.scenarios import *  # noqa: F403

ENGINE = Compose


def test_the_image_adds_little_to_its_base_and_other_files_do_not_change_it(node):
    sizes = node.run(f"docker image inspect -f '{{{{.Size}}}}' {images.DAEMON} debian:13-slim")
    ours, base = map(int, sizes.split())
    assert ours - base < 30e6
    image = images.build_daemon(node)
    node.run("echo '# An edit.' >>/mnt/source/deploy/compose.yaml")
    assert images.build_daemon(node) == image


def test_models_can_reach_other_networks(stack, node):
    node.serve("web", f"docker run --network=host {images.APP} python3 -m http.server 8080")
    node.wait_for(f"curl --fail {ADDRESS}:8080/app.py")
    assert "tensorlease" in stack.run_in("triton", f"curl --silent --fail {ADDRESS}:8080/app.py")


def test_restarting_or_changing_the_daemon_leaves_the_programs_and_their_leases(stack, node):
    apps, daemon = stack.pids("app"), stack.pids("tensorlease")
    stack.compose("restart tensorlease")
    stack.wait_for_answers()
    assert stack.pids("tensorlease") != daemon

    daemon = stack.pids("tensorlease")
    node.run("sed -i 's/mem_limit: 2560m/mem_limit: 3g/' /mnt/source/deploy/compose.yaml")
    stack.start()
    stack.wait_for_answers()
    assert stack.pids("tensorlease") != daemon
    assert stack.pids("app") == apps


def test_the_programs_come_back_after_a_restart_of_everything(stack):
    apps = stack.pids("app")
    stack.compose("restart")
    stack.wait_for_answers()
    assert not set(stack.pids("app")) & set(apps)
