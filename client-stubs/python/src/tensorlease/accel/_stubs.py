"""Puts a stub of ours in front of the one by which a tritonclient reaches its server."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from tensorlease.accel import _routing

_ARGUMENTS = "_tensorlease_arguments"


class Stub:
    """What it does not define is the original's. It keeps no reference to its client."""

    def __init__(self, original: Any, arguments: Mapping[str, Any], scheme: str) -> None:
        self.original = original
        url = str(arguments.get("url", f"(client {id(self):x})"))
        has_tls = bool(arguments.get("ssl") or arguments.get("creds"))
        obstacle = ""
        if not arguments:
            obstacle = "it was made before install()"
        elif arguments.get("verbose"):
            obstacle = "with verbose=True, the client prints what crosses its connection"
        elif arguments.get("creds") or (has_tls and scheme == "http"):
            obstacle = "the daemon cannot match its TLS"
        elif scheme == "http" and "/" in url.rstrip("/"):
            obstacle = "its path shows that a proxy serves it"
        self.server = _routing.server_at(f"{scheme}://{url}", has_tls=has_tls, obstacle=obstacle)

    def __getattr__(self, name: str) -> Any:
        if name == "original":  # It is being copied.
            raise AttributeError(name)
        return getattr(self.original, name)


def patch_client(kind: Any, attribute: str, make: Callable[[Any, Mapping[str, Any]], Stub]) -> None:
    """Has each client of a class find, under `attribute`, what `make` makes of its own stub."""
    initialise = kind.__init__
    names = list(inspect.signature(initialise).parameters)[1:]

    @functools.wraps(initialise)
    def remember_arguments(self: Any, *args: Any, **kwargs: Any) -> None:
        vars(self)[_ARGUMENTS] = dict(zip(names, args, strict=False)) | kwargs
        initialise(self, *args, **kwargs)

    def get_stub(self: Any) -> Stub:
        own = vars(self)
        if attribute not in own:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {attribute!r}")
        if not isinstance(stub := own[attribute], Stub):
            stub = own[attribute] = make(stub, own.get(_ARGUMENTS, {}))
        return stub

    def set_stub(self: Any, stub: Any) -> None:
        vars(self)[attribute] = stub

    kind.__init__ = remember_arguments
    setattr(kind, attribute, property(get_stub, set_stub))
