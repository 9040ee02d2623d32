"""deploy/kubernetes/gpu: one user and one PID namespace, though with no GPU."""

from cluster.kubernetes import KubernetesForGpuLeases
from cluster.scenarios import *  # noqa: F403

ENGINE = KubernetesForGpuLeases
