"""Runs each scenario in each language."""

import contextlib

import pytest

from conformance.driver import Driver
from conformance.languages import LANGUAGES


def pytest_addoption(parser):
    parser.addoption("--language", choices=LANGUAGES, help="run the scenarios in this one only")


def pytest_generate_tests(metafunc):
    if "language" in metafunc.fixturenames:
        only = metafunc.config.getoption("language", None)
        metafunc.parametrize("language", [only] if only else LANGUAGES, scope="module")


@pytest.fixture(scope="module")
def driver_env():
    """What to add to the environment of the file's drivers."""
    return {}


@pytest.fixture(scope="module")
def shared_driver(language, driver_env):
    """Gives the driver that a file's scenarios share, or a new one if it has died."""
    with contextlib.ExitStack() as stack:
        started = []

        def get():
            if not (started and started[-1].alive):
                started.append(stack.enter_context(Driver(language, driver_env)))
            return started[-1]

        yield get


@pytest.fixture
def driver(shared_driver):
    return shared_driver()


@pytest.fixture
def connect(driver, make_daemon):
    """Connects to a daemon. After the scenario the client is closed, and must leave nothing."""
    clients = []

    def connect_to(daemon, **fields):
        clients.append((daemon, driver.connect(socket=daemon.socket, **fields)))
        return clients[-1][1]

    yield connect_to
    for daemon, client in clients:
        daemon.triton.open_gates()
        client.close()
    for daemon, _ in clients:
        if daemon.running:
            daemon.wait_until_empty()


@pytest.fixture
def client(connect, daemon):
    return connect(daemon)


@pytest.fixture
def load(client, daemon):
    """Loads a model into Triton, and gets it through the client."""

    def load_model(name, **fields):
        daemon.triton.load(name)
        return client.model(name, **fields)

    return load_model
