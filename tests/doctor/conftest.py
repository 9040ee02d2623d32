import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("doctor.report")

from support import Triton  # noqa: E402


class WrappedTriton(Triton):
    """A Triton whose command is appended to `wrapper`."""

    def __init__(self, wrapper, **options):
        super().__init__(**options)
        self._wrapper = wrapper

    def _spawn(self, command, env):
        super()._spawn([*self._wrapper, *command], env)


@pytest.fixture
def wrapped_triton():
    """Ask for it before `make_daemon`, so that it outlasts the daemons."""
    with contextlib.ExitStack() as stack:
        yield lambda wrapper: stack.enter_context(WrappedTriton(wrapper))


@pytest.fixture
def folder():
    """A folder with a short path, in which any user can make a socket."""
    path = Path(tempfile.mkdtemp(prefix="doctor-"))
    path.chmod(0o1777)
    yield path
    shutil.rmtree(path)


@pytest.fixture
def vacant(folder):
    """The path of a socket that no daemon has."""
    return str(folder / "vacant.sock")
