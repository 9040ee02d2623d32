"""The upstreams that a test runs on, as marks that set its parameter `release`."""

from typing import NamedTuple

import pytest

from support.triton import triton_is_at_least, triton_version


class Release(NamedTuple):
    version: str
    args: tuple[str, ...] = ()
    fake: bool = True
    misses_marks: bool = False

    def __str__(self):
        traits = ["fake" if self.fake else "real", self.version, *self.args]
        return " ".join(traits + ["misses marks"] * self.misses_marks)


REAL = Release(triton_version(), fake=False)
# The fake as 2.51 shows that it passes on faithfully what it does not mean to change.
UNCHANGED = [REAL, Release("2.51.0")]
DEFERRING = [Release("2.53.0"), Release("2.68.0", ("--allow-client-shm=true",))]
MISSING_MARKS = Release("2.59.0", misses_marks=True)
SUPPORTED = [*UNCHANGED, *DEFERRING, MISSING_MARKS]
WITHOUT_FENCE = Release("2.49.0")
WITHOUT_CLIENT_SHM = Release("2.68.0")

REAL_DEFERS = triton_is_at_least(2, 53)
# The fake can neither refuse nor hold back an unregister that the real server behind it has taken.
needs_refusals = pytest.mark.skipif(REAL_DEFERS, reason="this Triton defers an unregister")

PASSWORD = [("triton-grpc-protocol-admin", "sesame")]


def on(*releases):
    return pytest.mark.parametrize("release", releases, ids=str)


def restricting(groups):
    """The real server and the fake, with those protocols open only to whoever has PASSWORD."""
    flag = f"--grpc-restricted-protocol={groups}:admin=sesame"
    return [release._replace(args=(flag,)) for release in UNCHANGED]
