"""Where the daemon is if nobody says. It and every client follow the rule in protocol.md."""

import contextlib
import os

_SYSTEM_FOLDER = "/run/tensorlease"


def default_socket() -> str:
    uid = os.geteuid()
    if uid != 0 and not os.path.exists(_SYSTEM_FOLDER):
        for folder in os.getenv("XDG_RUNTIME_DIR", ""), f"/run/user/{uid}", os.getenv("HOME", ""):
            with contextlib.suppress(OSError):
                if os.stat(folder).st_uid == uid:
                    return f"{folder}/.tensorlease/tensorlease.sock"
    return f"{_SYSTEM_FOLDER}/tensorlease.sock"
