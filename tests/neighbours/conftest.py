"""These tests use the client and the fixtures of tests/api."""

import os

import pytest

from api.conftest import (  # noqa: F401
    client,
    connect,
    daemon,
    daemon_config,
    framing,
    gate,
    http,
    models,
    other,
    route,
)
from api.users import CLIENTS, acting_as


@pytest.fixture
def login(connect):  # noqa: F811
    """Gives a daemon's sockets to the group CLIENTS, and connects as one of its members."""

    def login(server, uid, name="", *, groups=(CLIENTS,), **options):
        for path in server.socket, server.lane:
            os.chown(path, -1, CLIENTS)
        # gRPC imports parts of itself on first use, from where another uid may not be able to read.
        connect(server, session=False).status()
        with acting_as(uid, groups):
            return connect(server, name, **options)

    return login
