"""deploy/compose.gpu.yaml: one user and one PID namespace, though with no GPU."""

from cluster.compose import ComposeForGpuLeases
from cluster.scenarios import *  # noqa: F403

ENGINE = ComposeForGpuLeases
