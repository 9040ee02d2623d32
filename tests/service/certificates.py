"""Keys and certificates, made anew for each run."""

import subprocess
from pathlib import Path
from typing import NamedTuple


class Identity(NamedTuple):
    cert: Path
    key: Path


def openssl(*arguments):
    subprocess.run(["openssl", *arguments], check=True, capture_output=True)


def issue(folder, name, *, by=None, hosts=""):
    """Without `by`, it is an authority."""
    identity = Identity(folder / f"{name}.crt", folder / f"{name}.key")
    request = ["req", "-x509", "-subj", f"/CN={name}", "-days", "2", "-noenc"]
    request += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    if by:
        request += ["-CA", by.cert, "-CAkey", by.key, "-addext", "basicConstraints=CA:FALSE"]
    if hosts:
        request += ["-addext", f"subjectAltName={hosts}"]
    openssl(*request, "-out", identity.cert, "-keyout", identity.key)
    return identity
