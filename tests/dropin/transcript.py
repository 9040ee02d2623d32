"""Runs one program against Triton and through the daemon, and compares all that it was told."""

import functools
import inspect
import itertools

import grpc
from google.protobuf import text_format

LONGEST_TEXT = 1000


class Transcript:
    """For each call in the order of starting: its method, its replies, and its code and text."""

    def __init__(self):
        self.calls = []

    def begin(self, method):
        self.calls.append([method])
        return self.calls[-1]

    def lines(self):
        return [_show(entry) for call in self.calls for entry in call]

    def differences(self, other):
        return [
            f"call {number}, {call[0]}\n  Triton: {_show(expected)}\n  daemon: {_show(actual)}"
            for number, (call, other_call) in enumerate(zip(self.calls, other.calls, strict=True))
            for expected, actual in itertools.zip_longest(call, other_call, fillvalue="nothing")
            if expected != actual
        ]


def _show(entry):
    text = entry if isinstance(entry, str) else text_format.MessageToString(entry, as_one_line=True)
    return text[:LONGEST_TEXT]


def _ending(call):
    return f"{call.code().name}: {call.details() or ''}"


class RecordingStub:
    """Takes the place of the generated stub inside a tritonclient."""

    def __init__(self, stub, transcript):
        for method, callee in vars(stub).items():
            recorder = _Streaming if isinstance(callee, grpc.StreamStreamMultiCallable) else _Unary
            setattr(self, method, recorder(callee, functools.partial(transcript.begin, method)))


class _Unary:
    def __init__(self, callee, begin):
        self._callee = callee
        self._begin = begin

    def __call__(self, *args, **options):
        return self.future(*args, **options).result()

    def future(self, *args, **options):
        return _Future(self._callee.future(*args, **options), self._begin())


class _Future:
    """Records a call's outcome when the program first looks at it."""

    def __init__(self, call, entries):
        self._call = call
        self._entries = entries
        self.cancel = call.cancel
        self.done = call.done

    def add_done_callback(self, callback):
        self._call.add_done_callback(lambda _: callback(self))

    def result(self):
        try:
            self._entries[1:] = [self._call.result()]
        except grpc.RpcError as error:
            self._entries[1:] = [_ending(error)]
            raise
        return self._entries[1]


class _Streaming:
    def __init__(self, callee, begin):
        self._callee = callee
        self._begin = begin

    def __call__(self, *args, **options):
        return _Replies(self._callee(*args, **options), self._begin())


class _Replies:
    def __init__(self, call, entries):
        self._call = call
        self._entries = entries
        self.cancel = call.cancel
        self.is_active = call.is_active

    def __iter__(self):
        return self

    def __next__(self):
        try:
            self._entries.append(next(self._call))
        except (StopIteration, grpc.RpcError):
            self._entries.append(_ending(self._call))
            raise
        return self._entries[-1]


def compared(program):
    """Makes a test that runs `program` with an `app` of Triton's, then one of each daemon's.

    The program's own assertions must hold every time, and the transcripts must be equal.
    """

    @functools.wraps(program)
    def test(apps, **fixtures):
        expected = None
        for route, open_app in apps.items():
            print(f"running on the route {route}")
            with open_app() as app:
                program(app, **fixtures)
            expected = expected or app.transcript
            assert expected.calls, "the program made no call"
            differences = expected.differences(app.transcript)
            if differences:
                raise AssertionError("\n".join([f"on the route {route}:", *differences]))

    signature = inspect.signature(program)
    app, *others = signature.parameters.values()
    test.__signature__ = signature.replace(parameters=[app.replace(name="apps"), *others])
    return test
