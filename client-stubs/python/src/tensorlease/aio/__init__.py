"""The client for asyncio. Its classes mirror those of `tensorlease`, which document them.

Nothing here blocks the event loop on the daemon. Cancelling a task cancels its request.
"""

from tensorlease.aio._client import Client, connect
from tensorlease.aio._leases import Lease, ModelLease, Ring
from tensorlease.aio._model import Model
from tensorlease.aio._sequence import Sequence
from tensorlease.aio._stream import Stream

__all__ = ["Client", "Lease", "Model", "ModelLease", "Ring", "Sequence", "Stream", "connect"]
