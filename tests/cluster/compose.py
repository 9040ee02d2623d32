"""deploy/compose.yaml, with two copies of the program."""

from cluster import images
from cluster.stack import KEY, ONE_USER, Stack

NO_GPU = """
services:
  triton: {deploy: !reset {}}
  tensorlease: {deploy: !reset {}}
  app: {deploy: !reset {}}
"""
CHANGES = """
services:
  app:
    scale: 2
    volumes: [/mnt/reports:/reports]
"""


class Compose(Stack):
    FILES = ("compose.yaml",)
    SIZE_SETTING = "the volume's size in Compose"

    def __init__(self, node):
        super().__init__(node, {"triton": 1, "tensorlease": 1, "app": 2})
        (node.mnt / "source/deploy/lease.key").write_text(f"{KEY}\n")
        node.write("/mnt/changes.yaml", CHANGES)
        node.write("/mnt/no-gpu.yaml", NO_GPU)

    def compose(self, arguments):
        files = ":".join([*self.FILES, "/mnt/no-gpu.yaml", "/mnt/changes.yaml"])
        variables = f"COMPOSE_FILE={files} MODELS=/mnt/models APP_IMAGE={images.APP}"
        return self.node.run(f"cd /mnt/source/deploy && {variables} docker compose {arguments}")

    def start(self):
        self.compose("up --detach")

    def stop(self):
        self.compose("down --volumes")

    def logs(self):
        return self.compose("logs --tail 30")

    def run_in(self, container, command):
        return self.compose(f"exec -T {container} {command}")

    def metrics_hosts(self):
        return ["127.0.0.1"]


class ComposeForGpuLeases(Compose):
    FILES = ("compose.yaml", "compose.gpu.yaml")
    USERS = ONE_USER
