"""Runs the Python models of tests/models outside Triton, for the stand-in."""

import json
import runpy
import struct
import sys
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2
from tritonclient.grpc import service_pb2 as wire

LENGTH = struct.Struct("<I")

# What those models use of the Python backend.
sys.modules["triton_python_backend_utils"] = SimpleNamespace(
    Tensor=lambda name, array: (name, array),
    InferenceResponse=lambda tensors=(), error=None: (dict(tensors), error),
    TritonError=ValueError,
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_START=1,
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_END=2,
)


class Output(NamedTuple):
    name: str
    datatype: str
    shape: tuple
    data: bytes
    # The input that the model returned as this output, if it did.
    same_as: str | None


class Model:
    def __init__(self, folder):
        self.config = model_config_pb2.ModelConfig(name=folder.name)
        text_format.Merge((folder / "config.pbtxt").read_text(), self.config)
        sys.path.append(str(folder / "1"))
        code = runpy.run_path(folder / "1" / self.config.default_model_filename)
        self.instance = code["TritonPythonModel"]()
        self.instance.initialize({"model_name": folder.name, "model_version": "1"})

    def metadata(self):
        batch = [-1] if self.config.max_batch_size else []

        def describe(tensors):
            return [
                {"name": each.name, "datatype": _datatype(each), "shape": [*batch, *each.dims]}
                for each in tensors
            ]

        return wire.ModelMetadataResponse(
            name=self.config.name,
            versions=["1"],
            platform="python",
            inputs=describe(self.config.input),
            outputs=describe(self.config.output),
        )

    def run(self, request, contents):
        """Returns the outputs that were asked for, or raises the model's ValueError."""
        inputs = {each.name: _decode(each, contents[each.name]) for each in request.inputs}
        [(arrays, error)] = self.instance.execute([_backend_request(request, inputs)])
        if error:
            raise error
        wanted = {each.name for each in request.outputs or self.config.output}
        outputs = []
        for each in self.config.output:
            if each.name in wanted and (array := arrays.get(each.name)) is not None:
                same_as = next((name for name in inputs if inputs[name] is array), None)
                outputs.append(
                    Output(each.name, _datatype(each), array.shape, _encode(array), same_as)
                )
        return outputs


def _backend_request(request, inputs):
    def tensor(name):
        return SimpleNamespace(name=lambda: name, as_numpy=lambda: inputs[name])

    parameters = {
        name: getattr(value, value.WhichOneof("parameter_choice"))
        for name, value in request.parameters.items()
    }
    return SimpleNamespace(
        inputs=lambda: [tensor(name) for name in inputs],
        parameters=lambda: json.dumps(parameters),
        request_id=lambda: request.id,
        correlation_id=lambda: 0,
        flags=lambda: 0,
    )


def _datatype(tensor):
    name = model_config_pb2.DataType.Name(tensor.data_type)
    return name.removeprefix("TYPE_").replace("STRING", "BYTES")


def _decode(tensor, data):
    if tensor.datatype != "BYTES":
        dtype = tensor.datatype.lower().replace("fp", "float")
        return np.frombuffer(data, dtype).reshape(tensor.shape)
    elements = []
    offset = 0
    while offset < len(data):
        start = offset + LENGTH.size
        offset = start + LENGTH.unpack_from(data, offset)[0]
        elements.append(data[start:offset])
    return np.array(elements, dtype=object).reshape(tensor.shape)


def _encode(array):
    if array.dtype != object:
        return array.tobytes()
    return b"".join(LENGTH.pack(len(element)) + element for element in array.flat)
