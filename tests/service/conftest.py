"""These tests use the client and the fixtures of tests/api, on the lane alone."""

import pytest

from api.conftest import connect, framing, gate, models  # noqa: F401


@pytest.fixture
def route():
    return "lane-http"
