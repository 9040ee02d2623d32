"""The future behind `async_infer` of tritonclient.grpc."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

import grpc

from tensorlease._worker import guarded
from tensorlease.accel import _relay
from tensorlease.accel._grpc_calls import Route, RpcFailed, as_rpc_error, response_to
from tensorlease.accel._routing import run_now
from tensorlease.v1.lane_pb2 import Frame


class CallbackThread:
    """Runs one client's callbacks in turn, as grpc does. A slow one holds up no other call."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        weakref.finalize(self, self._tasks.put, None).atexit = False
        threading.Thread(target=self._run, args=(self._tasks,), daemon=True).start()

    def soon(self, function: Callable[[Any], object], argument: object) -> None:
        self._tasks.put(functools.partial(function, argument))

    @staticmethod
    def _run(tasks: queue.SimpleQueue[Callable[[], object] | None]) -> None:
        while (task := tasks.get()) is not None:
            guarded(task)
            del task  # It may hold a lease.


class InferFuture(concurrent.futures.Future[Any]):
    def __init__(
        self, route: Route, request: Any, inference: _relay.Inference, thread: CallbackThread
    ) -> None:
        super().__init__()
        self._thread = thread
        self._direct: Any = None
        conclude = functools.partial(self._conclude, route, request, inference)
        number = inference.start(functools.partial(thread.soon, conclude))
        self._cancel_relayed = functools.partial(inference.session.connection.cancel, number)

    def cancel(self) -> bool:
        if is_cancelled := super().cancel():
            self._cancel_relayed()
            if self._direct is not None:
                self._direct.cancel()
        return is_cancelled

    def result(self, timeout: float | None = None) -> Any:
        try:
            return super().result(timeout)
        except concurrent.futures.CancelledError:
            raise grpc.FutureCancelledError from None
        except concurrent.futures.TimeoutError:
            raise grpc.FutureTimeoutError from None

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        super().add_done_callback(functools.partial(self._thread.soon, fn))

    def _conclude(
        self, route: Route, request: Any, inference: _relay.Inference, frame: Frame
    ) -> None:
        if self.cancelled():
            inference.abandon()
            return
        try:
            reply = run_now(inference.conclude(_relay.response_in(frame)))
            if reply is None:
                self._direct = route.start_directly(request)
                self._direct.add_done_callback(lambda direct: self._settle(direct.result))
            else:
                self._settle(lambda: response_to(request, reply))
        except _relay.Failed as failed:
            self._fail(as_rpc_error(failed))
        except ValueError as error:  # The program has closed its client meanwhile.
            self._fail(RpcFailed(grpc.StatusCode.CANCELLED, str(error)))

    def _settle(self, outcome: Callable[[], Any]) -> None:
        try:
            self.set_result(outcome())
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # It has been cancelled.
            self.set_exception(error)
