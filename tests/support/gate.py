"""Holds requests inside a model for as long as a test likes. The other half is in scripted.py."""

from pathlib import Path
from typing import Self

from support.waiting import wait_until


class Gate:
    """Starts closed. A request that meets it has read its inputs and has yet to write outputs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(exist_ok=True)
        (path / "arrivals").write_bytes(b"")
        self.close()

    @property
    def parameters(self) -> dict[str, str]:
        """The request parameters that send a request through this gate."""
        return {"gate": str(self.path)}

    @property
    def arrivals(self) -> int:
        """How many requests have reached the gate, open or closed."""
        return (self.path / "arrivals").stat().st_size

    def wait_for_arrival(self, count: int = 1) -> None:
        wait_until(lambda: self.arrivals >= count, f"{count} request(s) to reach the gate")

    def open(self) -> None:
        (self.path / "closed").unlink(missing_ok=True)

    def close(self) -> None:
        (self.path / "closed").touch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.open()
