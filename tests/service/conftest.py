"""These tests use the client and the fixtures of tests/api, on the lane alone."""

import pytest

from api.conftest import connect, framing, gate, models, mortal  # noqa: F401
from support.process import reserve_port


@pytest.fixture
def route():
    return "lane-http"


@pytest.fixture
def address():
    """For a daemon's metrics."""
    with reserve_port() as port:
        yield f"127.0.0.1:{port.getsockname()[1]}"
