import contextlib
import os
import uuid
from pathlib import Path

import pytest

from accel.accelerated_app import AcceleratedApp
from accel.app import KINDS
from accel.running import address_for
from cuda.harness.remote import Remote
from python_client.helpers import environment


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def start_app(make_daemon):
    """Starts an accelerated program, by default with a client of the daemon's own Triton."""
    with contextlib.ExitStack() as stack:

        def start(daemon, kind, url=None, **options):
            url = url or address_for(kind, daemon.triton)
            app = Remote(environment(daemon), AcceleratedApp, kind, url, **options)
            stack.callback(app.kill)
            return app

        yield start


@pytest.fixture
def new_key():
    """Gives keys for files in /dev/shm, which go after the test."""
    keys = []

    def new_key():
        keys.append(f"/accel-test-{os.getpid()}-{uuid.uuid4().hex}")
        return keys[-1]

    yield new_key
    for key in keys:
        Path(f"/dev/shm{key}").unlink(missing_ok=True)
