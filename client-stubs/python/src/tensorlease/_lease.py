"""Raw leases, and the handles that let another process fill a lease."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from tensorlease._client_state import ClientState
from tensorlease._datatypes import BYTE, Array, DType, Shape, as_shape, byte_size_of
from tensorlease._deadline import NEVER, deadline_after
from tensorlease._errors import Reason, failure, invalid
from tensorlease._options import whole_number
from tensorlease._region import Hold, Region, map_file
from tensorlease._session import RELEASED, Holds, Session, loss_among

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclasses.dataclass(frozen=True)
class Handle:
    """Names an array in a host lease. Pickle it, and `attach` to it in another process."""

    path: str
    offset: int
    shape: Shape
    dtype: DType


def attach(handle: Handle) -> Array:
    """Maps the array that a handle names, in any process of the lease's user.

    It needs no client. The array stays mapped while it has views, even if the owner has gone.
    """
    byte_size = max(handle.offset + byte_size_of(handle.shape, handle.dtype), 1)
    try:
        mapping, _ = map_file(handle.path, byte_size)
    except FileNotFoundError:
        cause = "it has been released, or this process does not share /dev/shm with its owner"
        raise failure(Reason.LEASE_UNKNOWN, f"cannot attach to {handle.path}: {cause}") from None
    except OSError as error:
        denied = isinstance(error, PermissionError)
        raise failure(
            Reason.PERMISSION_DENIED if denied else Reason.MEMORY_UNAVAILABLE,
            f"cannot attach to {handle.path}: "
            + ("it is another user's lease" if denied else str(error.strerror)),
        ) from None
    return np.ndarray(handle.shape, handle.dtype, mapping, handle.offset)


def give_handle(region: Region, offset: int, shape: Shape, dtype: DType) -> Handle:
    if region.gpu is not None:
        raise invalid("a GPU lease cannot be attached to: only host memory has handles")
    region.reusable = False  # A mapping cannot be taken back.
    region.has_handle = True
    return Handle(region.path, offset, shape, dtype)


class Releasable(abc.ABC):
    """An object that is released at the end of a `with` block."""

    _may_wait = True
    """False under asyncio, where the methods that cannot be awaited raise SLICE_BUSY instead."""

    @abc.abstractmethod
    def release(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class LeaseInfo:
    """What the daemon granted."""

    def __init__(self, region: Region, byte_size: int) -> None:
        self.id = region.id
        self.byte_size = byte_size
        self.memory: Literal["host", "cuda"] = "host" if region.gpu is None else "cuda"
        self.path = region.path
        """The file of a host lease."""
        self.device = "" if region.gpu is None else region.gpu.uuid
        self.cuda_ipc_handle = region.cuda_ipc_handle
        """The 64 bytes by which another process opens a GPU lease. Empty for host memory."""
        self.fallback_reason = region.fallback_reason
        """Why memory="auto" gave host memory, if it did."""

    def __repr__(self) -> str:
        return f"<lease {self.id}: {self.byte_size} bytes of {self.device or 'host'} memory>"


class Lease(LeaseInfo, Releasable):
    """Memory that the caller lays out, from `client.lease`. It starts as zeros.

    Its arrays can be inputs of `model.infer`, or outputs in `out=`, without a copy. An output may
    overlap an input.

    After a timeout, `array`, `write` and `read` use a private copy until Triton has finished. No
    other thread may write to a view during those calls. If the lease is on a GPU, or several
    threads have used it, they wait for Triton instead: call `settle(timeout)` first to limit that
    wait. `handle` always waits.
    """

    def __init__(self, client: ClientState, session: Session, hold: Hold, byte_size: int) -> None:
        super().__init__(hold.region, byte_size)
        self._client = client  # The session lasts as long as this.
        self._session = session
        self._holds: Holds = (hold,)
        session.add_user(self)

    def array(
        self, dtype: DTypeLike = BYTE, shape: int | Sequence[int] | None = None, offset: int = 0
    ) -> Any:
        """Returns a view: a NumPy array or a `DeviceArray`. By default it runs to the end."""
        return self._writable().view(*self._locate(dtype, shape, offset))

    def handle(
        self, dtype: DTypeLike = BYTE, shape: int | Sequence[int] | None = None, offset: int = 0
    ) -> Handle:
        """As `array`, for another process to `attach` to."""
        return give_handle(self._settled().region, *self._locate(dtype, shape, offset))

    def write(self, data: bytes | bytearray | memoryview | Array, offset: int = 0) -> None:
        """Copies bytes, or an array's elements in row-major order, into the lease."""
        source = data if isinstance(data, np.ndarray) else np.frombuffer(bytes(data), BYTE)
        offset, _, dtype = self._locate(source.dtype.newbyteorder("="), source.shape, offset)
        region = self._writable().region
        if region.may_hold(source, offset + source.nbytes):
            source = source.copy()
        region.write(offset, source, dtype)

    def read(self, byte_size: int | None = None, offset: int = 0) -> bytes:
        """Copies bytes out of the lease. By default, all from `offset` on."""
        return self._writable().region.read(*self._locate(BYTE, byte_size, offset)).tobytes()

    def settle(self, timeout: float | None = None) -> None:
        """Waits until no request can touch this memory."""
        self._session.settle(self._session.check_holds(self._holds), deadline_after(timeout))

    def release(self) -> None:
        """Releases the lease. Its views stay valid, and keep the memory until they are dropped."""
        self._holds = RELEASED
        self._session.tidy(finish_gpu_work=self._may_wait and self.memory == "cuda")

    def __reduce__(self) -> Any:
        raise TypeError("a lease cannot be pickled. Send its handle(), and attach() to that.")

    def _notice_loss(self) -> None:
        if (loss := loss_among(self._holds)) is not None:
            self._holds = loss

    def _settled(self) -> Hold:
        holds = self._session.check_holds(self._holds)
        self._session.settle(holds, NEVER, abandoned_only=True, may_wait=self._may_wait)
        return holds[0]

    def _writable(self) -> Hold:
        (hold,) = self._session.check_holds(self._holds)
        region = hold.region
        region.note_thread()
        # Writes by another thread would be lost while the private copy is being made.
        may_copy = region.gpu is None and region.thread != 0
        if not (may_copy and self._session.pending.has_abandoned(hold)):
            return self._settled()
        self._session.make_writable(hold, may_wait=self._may_wait)
        return hold

    def _locate(
        self, dtype: DTypeLike, shape: int | Sequence[int] | None, offset: int
    ) -> tuple[int, Shape, DType]:
        element = np.dtype(dtype)
        if element.hasobject or not element.itemsize:
            raise invalid(f"a lease cannot hold elements of type {element}")
        offset = whole_number("offset", offset, 0)
        if shape is None:
            dimensions: Shape = (max(self.byte_size - offset, 0) // element.itemsize,)
        else:
            dimensions = as_shape("array", shape)
        byte_size = byte_size_of(dimensions, element)
        if offset + byte_size > self.byte_size:
            raise failure(
                Reason.SLICE_OUT_OF_RANGE,
                f"{byte_size} bytes at offset {offset} do not fit a lease of {self.byte_size}",
            )
        return offset, dimensions, element
