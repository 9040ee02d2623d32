import fcntl
import os
import subprocess

import pytest

from support import ROOT, daemon_binary


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    """The result of `./dev package`, made once for all workers."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    with (folder / "package.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(folder.glob("*.deb")):
            built_already = {**os.environ, "TENSORLEASE_BIN": str(daemon_binary())}
            subprocess.run([ROOT / "dev", "package", folder], env=built_already, check=True)
    (file,) = folder.glob("*.deb")
    return file
