import os
import shutil

import pytest

pytest.register_assert_rewrite("cluster.scenarios", "cluster.stack")

from cluster import images  # noqa: E402
from cluster.node import Node  # noqa: E402
from support import ROOT  # noqa: E402
from support.repository import Repository, identity_config  # noqa: E402

FIGURES = pytest.StashKey[list]()


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash.get(FIGURES, []):
        terminalreporter.write_line(line)


def prepare(node):
    """Gives it Docker, the images, a model, and a copy of what the daemon's image is built from."""
    shutil.copytree(ROOT / "deploy", node.mnt / "source/deploy")
    shutil.copytree(os.environ["TENSORLEASE_TEST_DIST"], node.mnt / "source/build/dist")
    models = Repository(node.directory / "models")
    models.write("identity", identity_config("INT32"))
    shutil.copytree(models.path / "identity", node.mnt / "models/identity")
    node.serve("docker", "dockerd")
    node.wait_for("docker version")
    images.provide(node)


@pytest.fixture(scope="session")
def node():
    with Node() as node:
        prepare(node)
        images.build_daemon(node)
        yield node


@pytest.fixture(scope="module")
def stack(request, node):
    """The module's ENGINE, with every container up."""
    stack = request.module.ENGINE(node)
    try:
        stack.start()
        stack.wait_for_answers()
    except BaseException:
        print(stack.logs())
        raise
    yield stack
    stack.stop()
    stack.assert_gone()
    request.config.stash.setdefault(FIGURES, []).append(stack.figures())


@pytest.fixture(autouse=True)
def sound(stack):
    """Every test must leave the programs served, with no wrong answer and no lease left."""
    yield
    try:
        stack.assert_sound()
    finally:
        print(stack.logs())
