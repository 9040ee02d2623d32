"""deploy/kubernetes, with two replicas on a node that claims to have two GPUs."""

import functools
import json

from cluster import control_plane, images
from cluster.stack import KEY, ONE_USER, Stack

# The shipped pod asks for more than a small host has, and the program needs somewhere to report.
# The node has no driver for claims.
RESOURCES = {"requests": {"cpu": "100m", "memory": "256Mi"}, "claims": None}
POD_CHANGES = {
    "resourceClaims": None,
    "initContainers": [{"name": it, "resources": RESOURCES} for it in ("triton", "tensorlease")],
    "containers": [
        {
            "name": "app",
            "resources": RESOURCES,
            "volumeMounts": [{"name": "reports", "mountPath": "/reports"}],
        }
    ],
    "volumes": [{"name": "reports", "hostPath": {"path": "/mnt/reports"}}],
}
PATCH = {
    "apiVersion": "apps/v1",
    "kind": "Deployment",
    "metadata": {"name": "inference"},
    "spec": {"template": {"spec": POD_CHANGES}},
}
KUSTOMIZATION = {
    "patches": [{"patch": json.dumps(PATCH)}],
    "images": [
        {"name": f"registry.example.com/{name}", "newName": image, "newTag": "test"}
        for name, image in {"tensorlease": images.DAEMON, "app": images.APP}.items()
    ],
}
MODELS = """
apiVersion: v1
kind: PersistentVolume
metadata: {name: models}
spec: {accessModes: [ReadOnlyMany], capacity: {storage: 1Gi}, hostPath: {path: /mnt/models}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: models}
spec: {accessModes: [ReadOnlyMany], resources: {requests: {storage: 1Gi}}, volumeName: models}
"""


@functools.cache
def start_cluster(node):
    """Also provides what the manual asks for. It is started late, since it is never idle."""
    # The kubelet would try to pull an image that is tagged `latest`.
    tagged = {name: f"{name}:test" for name in (images.DAEMON, images.APP, images.PAUSE)}
    for name, new_name in tagged.items():
        node.run(f"docker tag {name} {new_name}")
    control_plane.start(node, [images.TRITON, *tagged.values()], pause=tagged[images.PAUSE], gpus=2)
    node.run(f"kubectl create secret generic lease-key --from-literal=key={KEY}")
    node.run(f"kubectl apply --filename - <<<'{MODELS}'")


class Kubernetes(Stack):
    FOLDER = "base"
    SIZE_SETTING = "the emptyDir's sizeLimit in a pod"

    def __init__(self, node):
        super().__init__(node, {"triton": 2, "tensorlease": 2, "app": 2})
        shipped = {"resources": [f"../source/deploy/kubernetes/{self.FOLDER}"]}
        node.write("/mnt/overlay/kustomization.yaml", json.dumps(KUSTOMIZATION | shipped))

    def start(self):
        start_cluster(self.node)
        self.apply()
        self.node.run("kubectl scale deployment/inference --replicas=2")

    def apply(self):
        self.node.run("kubectl apply --kustomize /mnt/overlay")

    def stop(self):
        self.node.run("kubectl delete deployment/inference --cascade=foreground")

    def logs(self):
        return self.node.attempt(
            "kubectl get pods; kubectl get events | tail -n 30; kubectl logs --all-containers "
            "--prefix --tail=15 --ignore-errors --selector app.kubernetes.io/name=inference"
        ).stdout

    def run_in(self, container, command):
        return self.node.run(f"kubectl exec deployment/inference -c {container} -- {command}")

    def metrics_hosts(self):
        return self.node.run("kubectl get pods -o jsonpath='{.items[*].status.podIP}'").split()


class KubernetesForGpuLeases(Kubernetes):
    FOLDER = "gpu"
    USERS = ONE_USER
