"""Gives the node's Docker a stand-in for each image that it would pull, since it has no network."""

import shutil
import subprocess

import yaml

from containers.manifests import DEPLOY
from support import ROOT
from support.debian import debian_root
from support.triton import installed_wheel

DAEMON = "localhost/tensorlease"
APP = "localhost/app"
PAUSE = "localhost/pause"
TRITON = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["triton"]["image"]

STAND_INS = """
FROM runtime AS triton
COPY triton /opt/triton
COPY tritonserver /usr/local/bin/

FROM runtime AS app
COPY client /usr/lib/python3/dist-packages/tensorlease
COPY app.py /
ENV OPENBLAS_NUM_THREADS=1
CMD ["python3", "/app.py"]

FROM runtime AS pause
ENTRYPOINT ["sleep", "infinity"]
"""
# The wheel's Triton always allows shared memory, and does not know the flag for it.
TRITONSERVER = """#!/bin/bash
for flag; do [[ $flag == --allow-client-shm=true ]] || flags+=("$flag"); done
exec /opt/triton/pytriton/tritonserver/bin/tritonserver "${flags[@]}"
"""


def provide(node):
    _import(node, "debian:13-slim", "ca-certificates")
    _import(node, "runtime", "curl,python3-numpy,python3-protobuf")
    context = node.mnt / "stand-ins"
    packages = installed_wheel().parents[1]
    for folder in ("pytriton/tritonserver/bin", "nvidia_pytriton.libs"):
        shutil.copytree(packages / folder, context / "triton" / folder)
    shutil.copytree(ROOT / "client-stubs/python/src/tensorlease", context / "client")
    shutil.copy(ROOT / "tests/cluster/app.py", context)
    (context / "Dockerfile").write_text(STAND_INS)
    (context / "tritonserver").write_text(TRITONSERVER)
    (context / "tritonserver").chmod(0o755)
    for target, name in {"triton": TRITON, "app": APP, "pause": PAUSE}.items():
        node.run(f"docker build --target {target} --tag {name} /mnt/stand-ins")


def build_daemon(node):
    """Builds deploy/Dockerfile as the manual says, and returns the image's id."""
    node.run(f"cd /mnt/source && docker build --file deploy/Dockerfile --tag {DAEMON} .")
    return node.run(f"docker image inspect --format '{{{{.Id}}}}' {DAEMON}")


def _import(node, name, packages):
    # What Debian's slim images leave out, and the sources that cannot be reached.
    unwanted = ["usr/share/doc", "usr/share/locale", "usr/share/man", "etc/apt/sources.list"]
    tar = ["tar", "--create", f"--file={node.mnt}/root.tar", "--numeric-owner"]
    tar += [f"--exclude=./{path}" for path in unwanted]
    subprocess.run([*tar, "--directory", debian_root("trixie", packages), "."], check=True)
    node.run(f"docker import /mnt/root.tar {name} && rm /mnt/root.tar")
