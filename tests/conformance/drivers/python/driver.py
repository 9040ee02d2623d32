"""The Python client's driver. tests/conformance/README.md has the protocol."""

import concurrent.futures
import json
import sys
import tempfile
import threading

import numpy as np

import tensorlease
from tensorlease._datatypes import WIRE_TYPES, dtype_of

DATATYPES = {dtype_of(name): name for name in WIRE_TYPES}
LAYOUT = ("shapes", "byte_sizes", "memory", "split")

objects = {}
cancellations = {}
printing = threading.Lock()


def read_tensor(tensor):
    dtype = dtype_of(tensor["datatype"])
    if "file" in tensor:
        return np.fromfile(tensor["file"], dtype).reshape(tensor["shape"])
    return np.array(tensor.get("strings", tensor.get("values")), dtype).reshape(tensor["shape"])


def write_tensor(array):
    tensor = {"datatype": DATATYPES[array.dtype], "shape": array.shape}
    if tensor["datatype"] == "BYTES":
        return tensor | {"strings": [each.decode() for each in array.flat]}
    if tensor["datatype"] in ("INT32", "INT64", "FP32"):
        return tensor | {"values": array.ravel().tolist()}
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        file.write(array.tobytes())
    return tensor | {"file": file.name}


def write_result(result):
    return {
        "outputs": {name: write_tensor(np.asarray(output)) for name, output in result.items()},
        "request_id": result.id,
        "version": result.version,
        "parameters": result.parameters,
    }


def write_error(error):
    if isinstance(error, tensorlease.Error):
        details = {name: getattr(error, name) for name in ("reason", "outcome", "retryable")}
        return {"error": details | {"message": str(error)}}
    if isinstance(error, concurrent.futures.CancelledError):
        return {"error": {"reason": "CANCELLED"}}
    return {"error": {"reason": "OTHER", "message": repr(error)}}


def write_specs(specs):
    return [{"name": s.name, "datatype": s.datatype, "shape": s.shape} for s in specs.values()]


def seconds(milliseconds):
    return milliseconds and milliseconds / 1000


class Command:
    """Has a method for each `op`, which returns the reply, or the object to keep."""

    def __init__(self, fields):
        self.fields = fields
        self.cancelled = cancellations[fields["id"]] = concurrent.futures.Future()

    def execute(self):
        try:
            reply = getattr(self, self.fields["op"])() or {}
            if "as" in self.fields:
                objects[self.fields["as"]], reply = reply["keep"], {}
        except Exception as error:
            reply = write_error(error)
        with printing:
            print(json.dumps(reply | {"id": self.fields["id"]}), flush=True)

    @property
    def on(self):
        return objects[self.fields["on"]]

    @property
    def inputs(self):
        return {name: read_tensor(tensor) for name, tensor in self.fields["inputs"].items()}

    @property
    def options(self):
        options = dict(self.fields.get("options", {}))
        if "request_id" in options:
            options["id"] = options.pop("request_id")
        for name in ("timeout", "queue_timeout"):
            options[name] = seconds(options.pop(f"{name}_ms", None))
        return options

    def pick(self, *names):
        return {name: self.fields[name] for name in names if name in self.fields}

    def outcome_of(self, future):
        self.cancelled.add_done_callback(lambda _: future.cancel())
        try:
            return write_result(future.result())
        finally:
            del cancellations[self.fields["id"]]  # It would keep the result's memory.

    def submit_many(self, **options):
        inputs, options = self.inputs, options | self.options
        futures = [self.on.submit(inputs, **options) for _ in range(self.fields["times"])]
        self.cancelled.add_done_callback(lambda _: [each.cancel() for each in futures.copy()])
        try:
            results = [
                write_error(each.exception()) if each.exception() else write_result(each.result())
                for each in futures
            ]
            return {"results": results}
        finally:
            futures.clear()  # They would keep the results' memory.

    def connect(self):
        wait = seconds(self.fields.get("wait_ms"))
        return {"keep": tensorlease.connect(**self.pick("socket", "name"), wait=wait)}

    def model(self):
        return {"keep": self.on.model(**self.pick("name", "version"))}

    def describe(self):
        info = self.on.describe()
        facts = {name: getattr(info, name) for name in ("max_batch_size", "decoupled", "stateful")}
        return facts | {"inputs": write_specs(info.inputs), "outputs": write_specs(info.outputs)}

    def infer(self):
        if "times" in self.fields:
            return self.submit_many()
        return self.outcome_of(self.on.submit(self.inputs, **self.options))

    def lease(self):
        wait = seconds(self.fields.get("wait_ms"))
        return {"keep": self.on.lease(**self.pick(*LAYOUT), wait=wait)}

    def pool(self):
        return {"keep": self.on.ring(**self.pick("size", *LAYOUT))}

    def acquire(self):
        return {"keep": self.on.acquire(seconds(self.fields.get("timeout_ms")))}

    def write(self):
        for name, array in self.inputs.items():
            self.on[name] = array

    def run(self):
        return self.outcome_of(self.on.submit(**self.options))

    def gpu_handle(self):
        (lease,) = self.on.leases
        return {"handle": lease.cuda_ipc_handle.hex(), "device": lease.device}

    def view(self):
        return {"keep": self.on[self.fields["name"]]}

    def peek(self):
        return {"values": self.on.ravel().tolist()}

    def sequence(self):
        sharing = self.pick("shared", "start")
        return {"keep": self.on.sequence(self.fields.get("sequence_id"), **sharing)}

    def step(self):
        if "times" in self.fields:
            return self.submit_many(**self.pick("end"))
        source = objects[self.fields["lease"]] if "lease" in self.fields else self.inputs
        return write_result(self.on.infer(source, **self.pick("end"), **self.options))

    def end(self):
        self.on.end()

    def stream(self):
        return {"keep": self.on.stream(self.inputs, **self.options)}

    def next(self):
        part = next(self.on, None)
        return {"done": True} if part is None else write_result(part)

    def close(self):
        (self.on.release if hasattr(self.on, "release") else self.on.close)()

    def cancel(self):
        if cancelled := cancellations.get(self.fields["target"]):
            cancelled.set_result(None)


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        threading.Thread(target=Command(json.loads(line)).execute, daemon=True).start()
