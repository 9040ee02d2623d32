"""Runs a case on Triton directly and on every way through the daemon, and lists what differs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from differential import cases
from differential.configs import Model
from differential.differences import Mismatch, is_allowed
from differential.native_api import NativeApi
from differential.traffic import Api, Outcome, Run
from differential.triton_api import TritonApi
from support import DEADLINE, Daemon, Triton
from support.triton import LARGE_POOL

MISMATCHES_SHOWN = 2


@dataclass
class Servers:
    triton: Triton
    ways: dict[str, Callable[[], Api]]
    daemons: Sequence[Daemon]


@contextlib.contextmanager
def start_servers() -> Iterator[Servers]:
    with (
        Triton(args=["--cache-config=local,size=16777216", LARGE_POOL]) as triton,
        Daemon(triton, http=False) as by_grpc,
        Daemon(triton, http=True) as by_http,
    ):
        # If Triton differs from itself, the case is at fault and not the daemon.
        ways = {"Triton, a second time": functools.partial(TritonApi, triton.grpc_address)}
        for route, daemon in [("gRPC", by_grpc), ("HTTP", by_http)]:
            ways[f"Triton's API, {route} route"] = functools.partial(TritonApi, daemon.target)
            ways[f"native API, {route} route"] = functools.partial(NativeApi, daemon.socket)
        yield Servers(triton, ways, [by_grpc, by_http])


def check(servers: Servers, seed: int, patience: float = DEADLINE) -> str:
    """A report of the differences that are not allowed. It is empty if there are none."""
    case = cases.generate(seed)
    found = compare(servers, case, patience)
    if not found:
        return ""
    models = [f"model {model.name}:\n{model.text()}" for model in case.models]
    again = f"To run it again: ./dev soak differential --seed={seed} --cases=1"
    return "\n".join([f"seed {seed}, {cases.kind_of(seed).__name__}", *found, *models, again])


def compare(servers: Servers, case: cases.Case, patience: float = DEADLINE) -> list[str]:
    triton = servers.triton

    def run(api: Api) -> Outcome:
        with contextlib.closing(api):
            return case.send(Run(triton, api, patience), case.requests)

    found = []
    with loaded(triton, case.models):
        if case.is_cached:
            # A hit has no parameters, so every turn must find the cache full.
            run(TritonApi(triton.grpc_address))
        expected = run(TritonApi(triton.grpc_address))
        for way, connect in servers.ways.items():
            api = connect()
            try:
                actual = run(api)
            except AssertionError as hang:
                # What still runs would disturb the other turns.
                found.append(f"{way}: {hang}")
                break
            native = isinstance(api, NativeApi)
            found += [f"{way}: {it}" for it in differences(case, expected, actual, native)]
    return found


def differences(case: cases.Case, expected: Outcome, actual: Outcome, native: bool) -> list[str]:
    model = case.models[-1]
    found = [
        f"{request}\n  Triton: {tritons}\n  here:   {ours}"
        for request, tritons, ours in zip(
            case.requests, expected.answers, actual.answers, strict=True
        )
        if tritons != ours and not is_allowed(Mismatch(request, tritons, ours, native, model))
    ][:MISMATCHES_SHOWN]
    if actual.widest != expected.widest:
        found.append(f"the widest batch is {actual.widest}, and Triton's {expected.widest}")
    return found


@contextlib.contextmanager
def loaded(triton: Triton, models: Sequence[Model]) -> Iterator[None]:
    # Loading an ensemble loads its steps, and would load a Python step a second time.
    for model in models:
        triton.repository.write(model.name, model.text())
    triton.reload(models[-1].name)
    yield
    # A Python model takes a second to go, and nothing needs to wait for that.
    for model in reversed(models):
        triton.call(f"repository/models/{model.name}/unload", {})
    triton.reset()
