"""Makes models, and traffic for them, from a seed."""

import functools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from api.tensors import DTYPES, as_array, strings
from differential import configs, traffic
from differential.calls import Request, one_number, steps
from differential.configs import DECOUPLED, Model, Tensor
from support.repository import DATATYPES
from tensorlease.v1 import tensorlease_pb2 as pb

CACHE = "response_cache { enable: true }"
ERROR_CODES = ("INTERNAL", "UNAVAILABLE", "INVALID_ARG", "NOT_FOUND", "UNSUPPORTED")


@dataclass
class Case:
    models: list[Model]
    """In the order of loading. The requests go to the last."""
    requests: list[Request]
    send: Callable[[traffic.Run, Sequence[Request]], traffic.Outcome]

    @property
    def is_cached(self) -> bool:
        return CACHE in self.models[0].settings


def tensors(rng: random.Random, name: str) -> Case:
    """Any tensors, on a model that keeps no state."""
    batch = rng.choice([0, 0, 4, 8])
    batcher = batch > 0 and rng.random() < 0.6
    datatype = rng.choice(DATATYPES)
    pairs = [declare(rng, index, datatype, batcher) for index in range(rng.randint(1, 3))]
    versions = rng.choice([[1], [1], [1, 3]])
    settings = [f"version_policy {{ specific {{ versions: {versions} }} }}"]
    settings += ["dynamic_batching {}"] * batcher + [CACHE] * (rng.random() < 0.25)
    inputs, outputs = zip(*pairs, strict=True)
    models = in_ensembles(rng, Model(name, "", " ".join(settings), batch, inputs, outputs))
    if len(models) > 1:
        versions = [1]
    requests = [any_request(rng, models[-1], versions) for _ in range(rng.randint(5, 40))]
    return Case(models, requests, rng.choice([traffic.one_by_one, traffic.burst, traffic.stream]))


def declare(rng: random.Random, index: int, datatype: str, batcher: bool) -> tuple[Tensor, Tensor]:
    """An input, and the output that echoes it."""
    dims = [rng.choice([-1, 1, 2, 5]) for _ in range(rng.randint(1, 3))]
    given = Tensor(f"INPUT{index}", datatype, dims, optional=index > 0 and rng.random() < 0.5)
    returned = Tensor(f"OUTPUT{index}", datatype, dims)
    match rng.choice(["plain", "reshaped", "ragged", "wrong shape", "wrong type"]):
        case "reshaped" if -1 not in dims:
            reshape = f"reshape {{ shape: [{math.prod(dims)}] }}"
            return replace(given, more=reshape), replace(returned, more=reshape)
        case "ragged" if batcher:
            ragged = replace(given, dims=[-1], more="allow_ragged_batch: true")
            return ragged, replace(returned, dims=[-1])
        case "wrong shape":
            return given, replace(returned, dims=rng.choice([[1], [1, 37]]))
        case "wrong type":
            return given, replace(returned, datatype=rng.choice(["UINT8", "FP64"]))
    return given, returned


def any_request(rng: random.Random, model: Model, versions: list[int]) -> Request:
    batch = [rng.randint(1, model.max_batch_size)] if model.max_batch_size else []
    given = [tensor for tensor in model.inputs if not tensor.optional or rng.random() < 0.5]
    inputs = {
        it.name: values(
            rng, it.datatype, batch + [rng.randint(1, 4) if dim < 0 else dim for dim in it.dims]
        )
        for it in given
    }
    names = [name.replace("INPUT", "OUTPUT") for name in inputs]
    request = Request(
        model.name,
        inputs,
        outputs=rng.sample(names, rng.randint(0, len(names))),
        version=str(rng.choice(["", *versions])),
        id=rng.choice(["", "same", f"id-{rng.randrange(1000)}"]),
        parameters=rng.choice([{}, {}, {"count": -7, "flag": True, "text": 'a "b" é'}]),
        shared_memory=rng.random() < 0.5,
    )
    return spoil(rng, request) if rng.random() < 0.15 else request


def spoil(rng: random.Random, request: Request) -> Request:
    first = request.inputs["INPUT0"]
    other_type = np.zeros(first.shape, np.int8 if first.dtype == np.int32 else np.int32)
    changes = [
        {"inputs": {**request.inputs, "INPUT0": first[..., np.newaxis]}},
        {"inputs": {**request.inputs, "INPUT0": other_type}},
        {"inputs": {**request.inputs, "UNKNOWN": first}},
        {"inputs": {name: it for name, it in request.inputs.items() if name != "INPUT0"}},
        {"outputs": ["UNKNOWN"]},
        {"version": "9"},
    ]
    return replace(request, malformed=True, **rng.choice(changes))


def values(rng: random.Random, datatype: str, shape: list[int]) -> np.ndarray:
    count = math.prod(shape)
    if datatype == "BYTES":
        return strings(*(rng.randbytes(rng.randrange(5)) for _ in range(count))).reshape(shape)
    numbers = np.frombuffer(rng.randbytes(count), np.uint8).reshape(shape)
    return numbers.astype(DTYPES[pb.DataType.Value(f"DATA_TYPE_{datatype}")])


def empty_tensors(rng: random.Random, name: str) -> Case:
    """Tensors with no elements, and batches with no rows."""
    declared = [Tensor("INPUT0", dims=[-1])], [Tensor("OUTPUT0", dims=[-1])]
    model = Model(name, "", "", rng.choice([0, 4]), *declared)
    shapes = [(0, 3), (2, 0), (1, 1)] if model.max_batch_size else [(0,), (1,)]
    requests = [
        Request(name, {"INPUT0": np.ones(shape, np.int32)}, ["OUTPUT0"], shared_memory=shared)
        for shape in shapes
        for shared in (False, True)
    ]
    return Case([model], requests, rng.choice([traffic.one_by_one, traffic.stream]))


def wide_batches(rng: random.Random, name: str) -> Case:
    width = rng.choice([3, 24, 100, 160])
    batcher = f"dynamic_batching {{ {configs.full_batches(width)} }}"
    models = in_ensembles(rng, Model(name, "batches.py", batcher, width))
    requests = numbered(rng, models[-1], width * rng.randint(1, 2))
    send = functools.partial(traffic.batched, model=name, on_stream=rng.random() < 0.5)
    return Case(models, requests, send)


def queue_limits(rng: random.Random, name: str) -> Case:
    room = rng.choice([0, 1, 5])
    policy = f"max_queue_size: {room}" if room else "default_timeout_microseconds: 50000"
    models = in_ensembles(rng, Model(name, "identity.py", configs.queue_policy(policy), 1))
    requests = numbered(rng, models[-1], 1) * rng.randint(8, 30)
    return Case(models, requests, functools.partial(traffic.overflow, model=name, room=room))


def own_threads(rng: random.Random, name: str) -> Case:
    models = in_ensembles(rng, Model(name, "own_threads.py"))
    requests = [sometimes_failing(rng, it) for it in numbered(rng, models[-1], rng.randint(5, 80))]
    send = functools.partial(traffic.all_at_once, model=name, on_stream=rng.random() < 0.5)
    return Case(models, requests, send)


def echoed_sequences(rng: random.Random, name: str) -> Case:
    slots = rng.choice([1, 2, 8])
    strategy = rng.choice(["direct {}", f"oldest {{ max_candidate_sequences: {slots} }}"])
    return sequences(rng, Model(name, "", configs.sequence_batching(strategy), slots), slots)


def summed_sequences(rng: random.Random, name: str) -> Case:
    """Each answer depends on the order of all the steps before it."""
    slots = rng.choice([1, 4])
    strategy = f"oldest {{ max_candidate_sequences: {slots} }}" if slots > 1 else "direct {}"
    case = sequences(rng, Model(name, "running_sum.py", configs.sequence_batching(strategy)), slots)
    case.requests = [
        it if it.start or it.end else sometimes_failing(rng, it) for it in case.requests
    ]
    return case


def sequences(rng: random.Random, model: Model, slots: int) -> Case:
    models = in_ensembles(rng, model)
    # A caller that waits for each answer cannot have more sequences open than there are slots.
    send, most = rng.choice([(traffic.one_by_one, slots), (traffic.stream, 3 * slots)])
    requests = interleaved(rng, models[-1], rng.randint(1, most), shared_memory=rng.random() < 0.5)
    if rng.random() < 0.3:
        never_started = replace(requests[0], sequence=999, start=False, malformed=True)
        requests.insert(0, never_started)
    return Case(models, requests, send)


def interleaved(rng: random.Random, model: Model, count: int, **fields) -> list[Request]:
    # Text ids crash Triton 2.51 in an ensemble of an ensemble, with no daemon involved.
    first = rng.choice([1, 77, 2**40, 2**63, 5 if configs.is_nested(model) else "text-"])
    ids = [first + (str(index) if first == "text-" else index) for index in range(count)]
    fields |= {"batched": model.max_batch_size > 0, "outputs": ["OUTPUT0"]}
    left = [
        steps(model.name, it, rng.sample(range(1000), rng.randint(1, 8)), **fields) for it in ids
    ]
    turns = [sequence for sequence in left for _ in sequence]
    rng.shuffle(turns)
    return [sequence.pop(0) for sequence in turns]


def decoupled(rng: random.Random, name: str) -> Case:
    inputs = [Tensor("COUNT"), Tensor("FAIL_AT", optional=True)]
    outputs = [Tensor("INDEX"), Tensor("PAYLOAD", "UINT8", [-1])]
    model = Model(name, "repeat.py", DECOUPLED, 0, inputs, outputs)
    models = in_ensembles(rng, model)
    requests = []
    for index in range(rng.randint(2, 12)):
        # An ensemble whose step never answers fails, with a text that depends on timing.
        given = {"COUNT": as_array([rng.randint(len(models) > 1, 6)])}
        if len(models) == 1 and rng.random() < 0.3:
            given["FAIL_AT"] = as_array([rng.randrange(3)])
        shared = rng.random() < 0.5
        requests.append(
            Request(models[-1].name, given, id=str(index), decoupled=True, shared_memory=shared)
        )
    return Case(models, requests, rng.choice([traffic.one_by_one, traffic.stream]))


def iterative(rng: random.Random, name: str) -> Case:
    strategy = rng.choice(["direct {}", "oldest { max_candidate_sequences: 4 }"])
    batcher = configs.sequence_batching(f"iterative_sequence: true {strategy}")
    models = in_ensembles(rng, Model(name, "countdown.py", f"{DECOUPLED} {batcher}"))
    requests = [
        one_number(models[-1].name, rng.randint(1, 5), id=str(index), decoupled=True)
        for index in range(rng.randint(1, 8))
    ]
    return Case(models, requests, rng.choice([traffic.one_by_one, traffic.stream]))


def decoupled_sequences(rng: random.Random, name: str) -> Case:
    batcher = configs.sequence_batching("oldest { max_candidate_sequences: 4 }")
    model = Model(name, "answers_on_first.py", f"{DECOUPLED} {batcher}")
    return Case([model], interleaved(rng, model, rng.randint(1, 6), decoupled=True), traffic.stream)


def in_ensembles(rng: random.Random, model: Model) -> list[Model]:
    models = [model]
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        models.append(configs.ensemble_over(models[-1]))
    return models


def numbered(rng: random.Random, model: Model, count: int) -> list[Request]:
    fields = {"batched": model.max_batch_size > 0, "shared_memory": rng.random() < 0.5}
    return [one_number(model.name, it, outputs=["OUTPUT0"], **fields) for it in range(count)]


def sometimes_failing(rng: random.Random, request: Request) -> Request:
    if rng.random() < 0.8:
        return request
    return replace(request, parameters={"fail": "on purpose", "fail_code": rng.choice(ERROR_CODES)})


# Seeds take these in turn. Those on the echo backend load at once, so they come up more often.
KINDS = (
    *(wide_batches, queue_limits, own_threads, summed_sequences),
    *(decoupled, iterative, decoupled_sequences, empty_tensors),
    *[echoed_sequences] * 4,
    *[tensors] * 12,
)


def kind_of(seed: int) -> Callable[[random.Random, str], Case]:
    return KINDS[seed % len(KINDS)]


def generate(seed: int) -> Case:
    return kind_of(seed)(random.Random(seed), f"case_{seed}")
