"""The Python client of tensorlease: safe zero-copy inference on NVIDIA Triton.

Start with `connect`, or with `tensorlease.aio.connect` under asyncio.
"""

from tensorlease._client import Client, LeaseStatus, ModelEntry, connect
from tensorlease._device_array import DeviceArray
from tensorlease._errors import (
    Error,
    InvalidRequestError,
    Outcome,
    Reason,
    TimedOutError,
    UnavailableError,
)
from tensorlease._lease import Handle, Lease, LeaseInfo, attach
from tensorlease._model import Model
from tensorlease._model_info import ModelInfo, TensorSpec
from tensorlease._model_lease import ModelLease
from tensorlease._result import Result
from tensorlease._ring import Ring
from tensorlease._sequence import Sequence
from tensorlease._stream import Stream

__version__ = "0.2.0"

__all__ = [
    "Client",
    "DeviceArray",
    "Error",
    "Handle",
    "InvalidRequestError",
    "Lease",
    "LeaseInfo",
    "LeaseStatus",
    "Model",
    "ModelEntry",
    "ModelInfo",
    "ModelLease",
    "Outcome",
    "Reason",
    "Result",
    "Ring",
    "Sequence",
    "Stream",
    "TensorSpec",
    "TimedOutError",
    "UnavailableError",
    "attach",
    "connect",
]
