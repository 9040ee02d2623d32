"""With no socket named, the daemon and each client choose the same one."""

import os
import subprocess

import pytest

from api.namespaces import unshared, with_own_mounts
from conformance.driver import Driver, refused
from support import daemon_binary

SYSTEM = "/run/tensorlease/tensorlease.sock"
OWN = ".tensorlease/tensorlease.sock"
UID, STRANGER = 1234, 4321

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="a /run of its own needs root")


@pytest.mark.parametrize("uid", [0, UID])
def test_they_agree_whichever_folders_there_are(language, tmp_path, uid):
    # In this user namespace, what root owns belongs to `uid`.
    wrapper = with_own_mounts(f"mount --bind {tmp_path} /run") + unshared(f"--map-user={uid}")
    env = {"TENSORLEASE_SOCKET": "", "HOME": "/run/home", "XDG_RUNTIME_DIR": "/run/session"}
    steps = [
        ("home", 0, f"/run/home/{OWN}"),
        (f"user/{UID}", 0, f"/run/user/{UID}/{OWN}"),
        # `su` leaves the variable at the earlier user's folder.
        ("session", STRANGER, f"/run/user/{UID}/{OWN}"),
        ("session", 0, f"/run/session/{OWN}"),
        ("tensorlease", STRANGER, SYSTEM),
    ]
    with Driver(language, env, wrapper) as driver:
        for folder, owner, users_socket in [("home", STRANGER, SYSTEM), *steps]:
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            os.chown(tmp_path / folder, owner, owner)
            socket = users_socket if uid else SYSTEM
            check = [*wrapper, daemon_binary(), "check-config", "/dev/null"]
            settings = subprocess.check_output(check, env=os.environ | env, text=True)
            assert settings.startswith(f"socket: {socket}\n")
            with refused("DAEMON_UNAVAILABLE", socket):
                driver.connect()
