"""Writes model configurations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

HOUR_US = 3_600_000_000
DECOUPLED = "model_transaction_policy { decoupled: true }"


@dataclass(frozen=True)
class Tensor:
    name: str
    datatype: str = "INT32"
    dims: Sequence[int] = (1,)
    optional: bool = False
    more: str = ""
    """Fields that an ensemble around the model does not repeat."""

    def text(self) -> str:
        datatype = self.datatype.replace("BYTES", "STRING")
        fields = f'name: "{self.name}" data_type: TYPE_{datatype} dims: {list(self.dims)}'
        return f"{{ {fields} {'optional: true' * self.optional} {self.more} }}"


@dataclass(frozen=True)
class Model:
    name: str
    code: str = ""
    """A file of tests/models/code. With none, it is the echo backend."""
    settings: str = ""
    max_batch_size: int = 0
    inputs: Sequence[Tensor] = (Tensor("INPUT0"),)
    outputs: Sequence[Tensor] = (Tensor("OUTPUT0"),)

    def text(self) -> str:
        if "ensemble_scheduling" in self.settings:
            backend = 'platform: "ensemble"'
        elif self.code:
            backend = f'backend: "python" default_model_filename: "{self.code}"'
        else:
            backend = 'backend: "echo"'
        return "\n".join(
            [
                f"{backend} max_batch_size: {self.max_batch_size}",
                *(f"input {tensor.text()}" for tensor in self.inputs),
                *(f"output {tensor.text()}" for tensor in self.outputs),
                self.settings,
            ]
        )


def ensemble_over(model: Model) -> Model:
    maps = [
        f'{kind}_map {{ key: "{tensor.name}" value: "{tensor.name}" }}'
        for kind, tensors in [("input", model.inputs), ("output", model.outputs)]
        for tensor in tensors
    ]
    step = f'step {{ model_name: "{model.name}" model_version: -1 {" ".join(maps)} }}'
    return Model(
        f"over_{model.name}",
        settings=f"ensemble_scheduling {{ {step} }}",
        max_batch_size=model.max_batch_size,
        inputs=[replace(tensor, more="") for tensor in model.inputs],
        outputs=[replace(tensor, more="") for tensor in model.outputs],
    )


def is_nested(model: Model) -> bool:
    return model.name.startswith("over_over_")


def full_batches(width: int, longest_wait_us: int = HOUR_US) -> str:
    """The fields of a batcher that waits for `width` requests, so that timing shapes no batch."""
    return f"preferred_batch_size: [{width}] max_queue_delay_microseconds: {longest_wait_us}"


def queue_policy(policy: str) -> str:
    return f"dynamic_batching {{ default_queue_policy {{ {policy} }} }}"


def sequence_batching(strategy: str) -> str:
    return f"sequence_batching {{ max_sequence_idle_microseconds: {HOUR_US} {strategy} }}"
