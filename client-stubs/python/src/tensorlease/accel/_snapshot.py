"""An input's bytes, copied once: by `set_data_from_numpy`, straight into a lease."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorlease._datatypes import BYTE, Array
from tensorlease._region import Hold
from tensorlease._session import Session
from tensorlease.accel import _daemon, _routing


class Snapshot:
    """It is never written again, so any number of requests may read it."""

    __slots__ = ("_byte_size", "hold", "session")

    def __init__(self, session: Session, hold: Hold, array: Array) -> None:
        self.session = session
        self.hold = hold
        self._byte_size = array.nbytes
        hold.region.write(0, array, array.dtype)

    def view(self) -> Array:
        array: Array = self.hold.view(0, (self._byte_size,), BYTE)
        return array

    def __len__(self) -> int:
        return self._byte_size

    def __bytes__(self) -> bytes:
        return self.view().tobytes()

    def __reduce__(self) -> Any:
        return bytes, (bytes(self),)


Content = bytes | Snapshot


def in_lease(session: Session, content: Content) -> Snapshot | None:
    """The content in a lease of this session, unless it is small or there is none to be had."""
    if isinstance(content, Snapshot):
        if content.session is session and content.hold.region.lost is None:
            return content
        return _take(session, content.view())
    is_large = len(content) >= _daemon.LEAST_LEASED_BYTES
    return _take(session, np.frombuffer(content, BYTE)) if is_large else None


def _take(session: Session, array: Array) -> Snapshot | None:
    hold = _daemon.take_lease(session, array.nbytes)
    return None if hold is None else Snapshot(session, hold, array)


class _LeasedWhenCopied(np.ndarray[Any, Any]):
    """It passes tritonclient's own checks of an array, which end by asking for its bytes."""

    replace_snapshot: Callable[[Array], None] | None = None

    def tobytes(self, *_: Any, **__: Any) -> Any:
        array, session = self.view(np.ndarray), _routing.session_in_use()
        if self.replace_snapshot is not None:
            # The input's last lease can then be used again, while it is in the processor's cache.
            self.replace_snapshot(array)
        if session is not None and _daemon.may_keep(array.nbytes):
            return _take(session, array) or array.tobytes()
        return array.tobytes()


def patch_input(kind: Any, getter: str, attribute: str) -> None:
    """Lets an InferInput keep a snapshot in `attribute`. Those who call `getter` get bytes."""
    set_data = kind.set_data_from_numpy

    @functools.wraps(set_data)
    def set_data_from_numpy(self: Any, input_tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            type(input_tensor) in (np.ndarray, np.memmap)
            and input_tensor.nbytes >= _daemon.LEAST_LEASED_BYTES
            and input_tensor.dtype.kind not in "OSU"
        ):
            input_tensor = input_tensor.view(_LeasedWhenCopied)
            input_tensor.replace_snapshot = functools.partial(setattr, self, attribute)
        return set_data(self, input_tensor, *args, **kwargs)

    def get_bytes(self: Any) -> Any:
        if isinstance(content := getattr(self, attribute), Snapshot):
            setattr(self, attribute, content := bytes(content))
        return content

    kind.set_data_from_numpy = set_data_from_numpy
    setattr(kind, getter, get_bytes)


def content_of(tensor: Any, getter: str, attribute: str) -> Content | None:
    """What an InferInput holds, without copying a snapshot out of its lease."""
    if isinstance(snapshot := getattr(tensor, attribute, None), Snapshot):
        return snapshot
    content = getattr(tensor, getter)()
    return None if content is None else bytes(content)  # A program may have put any buffer there.


class Outline:
    """Shows tritonclient an InferInput of either protocol without its bytes."""

    def __init__(self, tensor: Any) -> None:
        self._get_tensor = tensor._get_tensor

    def _get_content(self) -> None:
        return None

    _get_binary_data = _get_content
