"""deploy/kubernetes, on a cluster of one node."""

from cluster.kubernetes import Kubernetes
from cluster.scenarios import *  # noqa: F403
from cluster.stack import status

ENGINE = Kubernetes


def test_the_cluster_accepts_the_gpu_variant(node):
    node.run("kubectl create namespace gpu")
    accepted = node.run(
        "kubectl apply -n gpu --dry-run=server -k /mnt/source/deploy/kubernetes/gpu"
    )
    assert "deployment.apps/inference created" in accepted


def test_edited_settings_roll_out_with_no_spare_gpu_and_keep_the_scale(stack, node):
    old = set(stack.pids("tensorlease"))
    with (node.mnt / "source/deploy/kubernetes/base/tensorlease.yaml").open("a") as settings:
        settings.write("limits: {total: {memory: 1GiB}}\n")
    stack.apply()
    stack.wait(lambda: not old & set(stack.pids("tensorlease")), "the old pods to go")
    node.run("kubectl rollout status deployment/inference --timeout=5m")
    stack.wait_for_answers()
    limits = [status(daemon)["memory"][0]["limit_bytes"] for daemon in stack.pids("tensorlease")]
    assert limits == [2**30] * 2
