"""Memory laid out for one request to a model: the fastest way to run it."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorlease import _cuda
from tensorlease._datatypes import STRINGS, Shape, as_shape, byte_size_of
from tensorlease._deadline import NEVER, Deadline, deadline_after
from tensorlease._errors import Error, mismatch
from tensorlease._lease import Handle, LeaseInfo, Releasable, give_handle
from tensorlease._lease_plan import PlannedMemory, Room
from tensorlease._model_handle import ModelHandle
from tensorlease._model_info import TensorSpec
from tensorlease._options import (
    REQUEST_KEYS,
    RequestOptions,
    check_keys,
    encode_options,
)
from tensorlease._private_copy import PrivateGpuCopy
from tensorlease._region import Hold
from tensorlease._request import Request
from tensorlease._result import Decoder, Result
from tensorlease._session import RELEASED, Holds, loss_among
from tensorlease._tensors import Input, check_is_mapping, check_shape, encode_input, input_spec
from tensorlease.v1 import tensorlease_pb2 as pb

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ModelLease(Releasable):
    """A model's inputs and outputs in shared memory, from `model.lease` or a ring.

    It starts as zeros. Fill the inputs and call `infer`, as often as needed. A lease is for one
    thread at a time.

    After a timeout, a cancellation or a KeyboardInterrupt, Triton may still use the memory. Writes
    then go to a private copy of the lease. The next `infer` waits for Triton, within its own
    timeout, and copies them in. In host memory, existing views switch to the copy when `infer`
    fails, or at the first `io[name]` after a future fails. In GPU memory they do not, so take new
    views.

    While a future is running, `io[name]` waits until it is done, times out or is cancelled.
    """

    def __init__(
        self,
        model: ModelHandle,
        memory: PlannedMemory,
        on_release: Callable[[], None] | None = None,
    ) -> None:
        session, plan, holds = memory
        self._model = model
        self._session = session
        self._plan = plan
        self._holds: Holds = holds
        self._gpus = [hold.region.gpu for hold in holds if hold.region.gpu is not None]
        self._on_release = on_release
        self._encoded_rest = model.encoded + plan.encode(holds)
        self._encoded_inputs: dict[str, bytes] = {}
        self._shapes: dict[str, Shape] = {}
        self._views: dict[str, Any] = {}
        self._private_on_gpu: dict[str, PrivateGpuCopy] = {}
        self._request: Request | None = None
        self._decoder = Decoder(session.cache, holds, holds)
        for name in plan.inputs:
            if (spec := plan.info.inputs[name]).dtype is not STRINGS:
                self._set_shape(spec, plan.shapes[name], holds)
        session.add_user(self)

    @property
    def leases(self) -> list[LeaseInfo]:
        """The memory granted: one lease for each placement in use."""
        holds = self._session.check_holds(self._holds)
        return [LeaseInfo(hold.region, hold.region.byte_size) for hold in holds]

    def __getitem__(self, name: str) -> Any:
        """Returns a writable view of an input, or an output of the latest result."""
        holds = self._writable(name)
        if (view := self._views.get(name)) is not None:
            return view
        info, latest = self._plan.info, self._decoder.latest
        if name in info.outputs and name not in info.inputs:
            if latest is None or name not in latest:
                raise mismatch(name, "is an output that the latest request did not return")
            return latest[name]
        spec, room = self._room_of(name)
        if name not in self._shapes:
            raise mismatch(name, "has been left out. Assign or reshape it to put it back.")
        if (private := self._private_on_gpu.get(name)) is not None:
            view = private.view(self._shapes[name], spec.dtype)
        else:
            view = holds[room.part].view(room.offset, self._shapes[name], spec.dtype)
        self._views[name] = view
        return view

    def __setitem__(self, name: str, value: Any) -> None:
        """Copies in an input, which takes the value's shape. This is how strings are set."""
        holds = self._writable(name)
        self._assign([self._input(name, value, _cuda.LEGACY_STREAM)], holds)

    def __delitem__(self, name: str) -> None:
        """Leaves an optional input out, until it is assigned or reshaped."""
        if not input_spec(self._plan.info, name).optional:
            raise mismatch(name, "is not optional")
        self._forget(name)

    def reshape(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Changes the shapes of inputs, within their room. Take new views afterwards."""
        holds = self._session.check_holds(self._holds)
        checked = []
        for name, dimensions in shapes.items():
            spec, room = self._room_of(name)
            shape = as_shape(name, dimensions)
            if shape != self._shapes.get(name):
                check_shape(spec, shape)
                self._check_fit(spec, shape, byte_size_of(shape, spec.dtype), room)
                checked.append((spec, shape))
        for spec, shape in checked:
            self._set_shape(spec, shape, holds)

    def infer(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[RequestOptions],
    ) -> Result:
        """Runs the model. The outputs are views, which the next `infer` overwrites.

        `inputs` are assigned first. All are read before any is written, so they may be views of
        this lease. Those in another lease, such as another model's outputs, are not copied, and
        apply only to this request.
        """
        deadline = deadline_after(timeout)
        request = self._prepare(inputs, options, deadline)
        try:
            return request.run(deadline)
        except BaseException:
            self._shield_abandoned_request()
            raise
        finally:
            del request  # As in `Request.run`.

    def submit(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[RequestOptions],
    ) -> concurrent.futures.Future[Result]:
        """As `infer`, but returns once the request is sent."""
        deadline = deadline_after(timeout)
        return self._prepare(inputs, options, deadline).submit(deadline)

    def settle(self, timeout: float | None = None) -> None:
        """Waits until no request can touch this memory."""
        self._settled(deadline_after(timeout))

    def handle(self, name: str) -> Handle:
        """Returns a handle for another process to `attach` to an input, in its current shape.

        It waits until no request is using the lease. GPU leases have no handles.
        """
        spec, room = self._room_of(name)
        shape = self[name].shape
        region = self._settled(NEVER)[room.part].region
        return give_handle(region, room.offset, shape, spec.dtype)

    def release(self) -> None:
        """Releases the lease. Its views stay valid, and keep the memory until they are dropped."""
        on_release, self._on_release = self._on_release, None
        self._let_go(RELEASED)
        if on_release is not None:
            on_release()
        self._session.tidy(finish_gpu_work=self._may_wait and bool(self._gpus))

    def __reduce__(self) -> Any:
        raise TypeError("a lease cannot be pickled. Send its handle(name), and attach() to that.")

    def _notice_loss(self) -> None:
        if (loss := loss_among(self._holds)) is not None:
            self._let_go(loss)

    def _let_go(self, why: pb.Error) -> None:
        self._holds, self._request = why, None
        self._views, self._private_on_gpu = {}, {}
        self._decoder = Decoder(self._session.cache)

    def _settled(self, deadline: Deadline) -> tuple[Hold, ...]:
        holds = self._session.check_holds(self._holds)
        self._session.settle(holds, deadline, may_wait=self._may_wait)
        return holds

    def _writable(self, name: str) -> tuple[Hold, ...]:
        holds = self._session.check_holds(self._holds)
        for hold in holds:
            is_plain = not hold.region.pins and hold.region.private is None
            if not (is_plain or self._session.make_writable(hold, may_wait=self._may_wait)):
                self._make_private_on_gpu(name, hold, holds)
        return holds

    def _make_private_on_gpu(self, name: str, busy: Hold, holds: tuple[Hold, ...]) -> None:
        room, region = self._plan.inputs.get(name), busy.region
        if room and holds[room.part] is busy and region.gpu and name not in self._private_on_gpu:
            private = PrivateGpuCopy(region.gpu, region.address + room.offset, room.byte_size)
            self._views.pop(name, None)
            self._private_on_gpu[name] = private

    def _shield_abandoned_request(self) -> None:
        """Switches to a private copy, so that old views cannot change the request's inputs."""
        with contextlib.suppress(Error):
            for hold in self._session.check_holds(self._holds):
                if not self._session.pending.has_awaited(hold):
                    self._session.make_writable(hold, may_wait=self._may_wait)

    def _copy_in_on_gpu(self) -> None:
        for name, private in self._private_on_gpu.copy().items():
            private.copy_in()
            self._views.pop(name, None)
            if not private.has_views():
                del self._private_on_gpu[name]

    def _prepare(
        self, inputs: Mapping[str, Any] | None, options: RequestOptions, deadline: Deadline
    ) -> Request:
        holds = self._settled(deadline)
        if inputs is None and self._request and not (options or self._gpus):
            return self._request
        return self._request_with(self._read(inputs, options), options, holds)

    def _read(self, inputs: Mapping[str, Any] | None, options: RequestOptions) -> list[Input]:
        """Waits for the caller's GPU work, as Triton cannot. It changes nothing in the lease."""
        stream = _cuda.LEGACY_STREAM
        if options:
            check_keys(options, REQUEST_KEYS)
            stream = _cuda.stream_handle(options.get("cuda_stream"))
        if self._gpus:
            _cuda.wait_for_stream(self._gpus, stream)
        if inputs is None:
            return []
        check_is_mapping(inputs)
        return [self._input(name, value, stream) for name, value in inputs.items()]

    def _input(self, name: str, value: Any, cuda_stream: int) -> Input:
        tensor = Input(self._plan.info, name, value, cuda_stream)
        if tensor.shape != tensor.spec.shape:
            check_shape(tensor.spec, tensor.shape)
        return tensor

    def _request_with(
        self, tensors: list[Input], options: RequestOptions, holds: tuple[Hold, ...]
    ) -> Request:
        """The lease must have settled."""
        if tensors:
            request = self._assign_or_borrow(tensors, holds)
        else:
            request = self._request or self._make_request(self._encoded_inputs, holds)
            self._request = request
        if self._private_on_gpu:
            self._copy_in_on_gpu()
        return request.with_fields(encode_options(options)) if options else request

    def _assign_or_borrow(self, tensors: list[Input], holds: tuple[Hold, ...]) -> Request:
        borrowed: dict[str, tuple[Hold, bytes]] = {}
        assigned = []
        for tensor in tensors:
            found = tensor.borrow(self._session.cache)
            # An output of this very lease, fed back in, is about to be overwritten.
            if found is None or any(found[0].region is hold.region for hold in holds):
                assigned.append(tensor)
            else:
                found[0].region.note_thread()
                borrowed[tensor.spec.name] = found
        self._assign(assigned, holds)
        encoded = self._encoded_inputs | {name: found[1] for name, found in borrowed.items()}
        return self._make_request(encoded, (*holds, *(found[0] for found in borrowed.values())))

    def _make_request(self, encoded_inputs: dict[str, bytes], holds: tuple[Hold, ...]) -> Request:
        encoded = self._encoded_rest + b"".join(encoded_inputs.values())
        return Request(self._model, self._session, encoded, holds, self._decoder)

    def _assign(self, tensors: list[Input], holds: tuple[Hold, ...]) -> None:
        """Writes the inputs. Sources that may overlap a destination are read first."""
        rooms, changed = self._plan.inputs, []
        for tensor in tensors:
            if (room := rooms.get(tensor.spec.name)) is not None:
                self._check_fit(tensor.spec, tensor.shape, tensor.byte_size, room)
            if tensor.data is not self._views.get(tensor.spec.name):
                if self._may_be_among_inputs(tensor, holds):
                    tensor.detach()
                changed.append(tensor)
        for tensor in changed:
            self._write(tensor, holds)

    def _may_be_among_inputs(self, tensor: Input, holds: tuple[Hold, ...]) -> bool:
        for hold, end in zip(holds, self._plan.ends_of_inputs, strict=True):
            if hold.region.may_hold(tensor.data, end):
                return True
        private = self._private_on_gpu
        return bool(private) and any(each.may_hold(tensor.data) for each in private.values())

    def _write(self, tensor: Input, holds: tuple[Hold, ...]) -> None:
        name = tensor.spec.name
        if (room := self._plan.inputs.get(name)) is None:
            self._forget(name)
            self._encoded_inputs[name] = tensor.encode_inline()
            return
        if (private := self._private_on_gpu.get(name)) is not None:
            private.write(tensor.data, tensor.dtype)
        else:
            holds[room.part].region.write(room.offset, tensor.data, tensor.dtype)
        if tensor.shape != self._shapes.get(name):
            self._set_shape(tensor.spec, tensor.shape, holds)

    def _set_shape(self, spec: TensorSpec, shape: Shape, holds: tuple[Hold, ...]) -> None:
        room = self._plan.inputs[spec.name].slice_in(holds)
        self._forget(spec.name)
        self._encoded_inputs[spec.name] = encode_input(spec.name, spec.datatype, shape, room)
        self._shapes[spec.name] = shape

    def _forget(self, name: str) -> None:
        self._request = None
        self._views.pop(name, None)
        self._shapes.pop(name, None)
        self._encoded_inputs.pop(name, None)

    def _room_of(self, name: str) -> tuple[TensorSpec, Room]:
        spec = input_spec(self._plan.info, name)
        if spec.dtype is STRINGS:
            raise mismatch(name, f"is BYTES, which has no view. Assign it: io[{name!r}] = [...]")
        if (room := self._plan.inputs.get(name)) is None:
            raise mismatch(name, "has no room in this lease. Name it in shapes=, or assign it.")
        return spec, room

    def _check_fit(self, spec: TensorSpec, shape: Shape, byte_size: int, room: Room) -> None:
        if byte_size <= room.byte_size:
            return
        info, advice = self._plan.info, "Lease with a larger shapes= or byte_sizes="
        most_rows = min(info.max_batch_size, 1) if info.stateful else info.max_batch_size
        if 0 < most_rows < shape[0] and not (self._plan.split or spec.is_shape_tensor):
            if info.stateful or info.decoupled:
                advice = f"The model takes a batch of at most {most_rows}"
            else:
                advice += f", and with split=True, since the model's max_batch_size is {most_rows}"
        raise mismatch(
            spec.name,
            f"needs {byte_size} bytes for shape {list(shape)}, but this lease has "
            f"{room.byte_size} for it. {advice}.",
        )
