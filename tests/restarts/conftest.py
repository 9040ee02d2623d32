import signal

import pytest

from api.conftest import (  # noqa: F401
    connect,
    daemon,
    daemon_config,
    framing,
    gate,
    http,
    models,
    mortal,
)


@pytest.fixture
def route():
    """Unless a mark of api.routes says otherwise."""
    return "lane-http"


@pytest.fixture
def client(connect, daemon):  # noqa: F811
    return connect(daemon, "client")


@pytest.fixture(params=[signal.SIGKILL, signal.SIGUSR2], ids=lambda it: it.name)
def ending(request):
    """Each of the signals after which a daemon's successor takes over."""
    return request.param


@pytest.fixture
def resume(connect, daemon):  # noqa: F811
    """Gives a client on a new connection that goes on with another's session and mappings."""
    return lambda client: connect(daemon, session=False).resume(client)
