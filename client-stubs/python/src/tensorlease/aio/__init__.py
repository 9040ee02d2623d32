"""The client for asyncio. Its classes mirror those of `tensorlease`, which document them.

Nothing here blocks the event loop on the daemon. Cancelling a task cancels its request.

Methods that are not awaited, such as `io[name]`, raise SLICE_BUSY where the blocking client would
wait for a request. Call `await io.settle()` first.

A stream stops its model when the last task that reads it is cancelled or fails. To limit the wait
for one response and keep the stream, use `asyncio.wait_for(anext(stream), seconds)`.
"""

from tensorlease.aio._client import Client, connect
from tensorlease.aio._leases import Lease, ModelLease, Ring
from tensorlease.aio._model import Model
from tensorlease.aio._sequence import Sequence
from tensorlease.aio._stream import Stream

__all__ = ["Client", "Lease", "Model", "ModelLease", "Ring", "Sequence", "Stream", "connect"]
