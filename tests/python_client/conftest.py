import contextlib
import functools
import subprocess
import sys

import pytest

import tensorlease
from python_client.helpers import environment, run_async


@pytest.fixture
def connect(daemon):
    """Connects to this test's daemon. The clients are closed before it stops."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(tensorlease.connect(daemon.socket, **options))


@pytest.fixture
def client(connect):
    return connect(name="test")


@pytest.fixture
def model(client, triton):
    """Loads a model, and returns the client's `Model` for it."""

    def load(name, **options):
        triton.load(name)
        return client.model(name, **options)

    return load


@pytest.fixture
def run(daemon):
    return functools.partial(run_async, daemon)


@pytest.fixture
def spawn(daemon):
    """Starts Python with these arguments, against this test's daemon. It is killed afterwards."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=environment(daemon),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                **options,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start
