"""docs/migrating.md does what it says."""

import re

import pytest

from dropin.watching import forget_regions, wait_for_triton
from python_client.helpers import run_python
from support import ROOT

MODELS = ["simple"]
PAGE = (ROOT / "docs/migrating.md").read_text()
USUAL_SOCKET = "/run/tensorlease/tensorlease.sock"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def assert_prints_the_sum(daemon, code):
    (line,) = run_python(daemon, "-c", code)
    assert line.strip("[]").split() == ["42"] * 16


@pytest.mark.parametrize("step", [1, 2, 3])
def test_each_step_gives_the_sum_and_leaves_nothing(daemon, step):
    assert_prints_the_sum(daemon, blocks("python")[step - 1].replace(USUAL_SOCKET, daemon.socket))
    daemon.wait_until_empty()


def test_the_first_step_is_only_a_change_of_address(daemon, triton):
    code = blocks("python")[0].replace(f"unix://{USUAL_SOCKET}", triton.grpc_address)
    assert triton.grpc_address in code
    # Triton alone may refuse an unregister that follows a reply so closely.
    assert_prints_the_sum(daemon, code.replace('client.unregister_system_shared_memory("io")', ""))
    forget_regions(triton)


def test_the_setting_turns_copying_on(refusing_triton, make_daemon, open_app):
    daemon = make_daemon(refusing_triton.grpc_address, config={}, start=False)
    (daemon.directory / "config.yaml").write_text(blocks("yaml")[0])
    app = open_app(wait_for_triton(daemon.start()))
    app.assert_works(app.region())
