"""Between Triton's HTTP protocol, which is JSON, and the gRPC messages that the daemon relays."""

from __future__ import annotations

import base64
import mmap
from typing import Any

import rapidjson

from tensorlease.accel._relay import Failed, LeasedOutput, Reply
from tensorlease.accel._routing import STRANDED, HandMade, stranded_regions
from tensorlease.v1 import relay_pb2 as relay

HEADER_LENGTH = "Inference-Header-Content-Length"

_REGION = "shared_memory_region"
_STATUSES = {5: 404, 12: 501, 13: 500, 14: 503}
"""By gRPC code. Triton gives 400 for the others."""
_IN_JSON = "it has tensors in JSON (binary_data=False)"


class Untranslatable(Exception):
    """Only Triton's HTTP port can say what becomes of such a request."""


class Response:
    """What tritonclient reads of geventhttpclient's response."""

    def __init__(self, text: bytes, outputs: Any = None, status: int = 200) -> None:
        self.status_code = status
        self.text = text
        self.outputs = outputs
        """The binary outputs that follow the text, if any."""

    def get(self, header: str, default: Any = None) -> Any:
        return len(self.text) if header == HEADER_LENGTH and self.outputs is not None else default

    def read(self, length: int | None = None) -> Any:
        return self.text if length is not None or self.outputs is None else self.outputs


class AioResponse:
    """What tritonclient reads of aiohttp's response. It serves as its own body."""

    def __init__(self, response: Response) -> None:
        self.status = response.status_code
        self.headers = self._response = response

    async def read(self) -> Any:
        return self._response.text if self._response.outputs is None else self

    def __getitem__(self, part: slice) -> Any:
        return self._response.outputs if part.start else self._response.text


class _Outputs:
    """Stands for the joined bytes of the outputs, of which `as_numpy` slices one at a time.

    A slice is as the library's own would be: read-only, or else writable and independent of every
    other.
    """

    def __init__(self, by_offset: dict[int, bytes | LeasedOutput], *, is_writable: bool) -> None:
        self._by_offset = by_offset
        self._is_writable = is_writable

    def __getitem__(self, part: slice) -> Any:
        output = self._by_offset[part.start]
        if isinstance(output, bytes):
            return bytearray(output) if self._is_writable else output
        return _copy_on_write(output) if self._is_writable else output.view()

    def __reduce__(self) -> Any:
        parts = (
            each if isinstance(each, bytes) else each.view() for each in self._by_offset.values()
        )
        return bytearray if self._is_writable else bytes, (b"".join(parts),)


class _PrivateMapping(mmap.mmap):
    output: LeasedOutput


def _copy_on_write(output: LeasedOutput) -> memoryview | bytearray:
    try:
        with open(output.hold.region.path, "rb", buffering=0) as file:
            end = output.offset + output.byte_size
            mapping = _PrivateMapping(file.fileno(), end, access=mmap.ACCESS_COPY)
    except (OSError, ValueError):  # The file goes with the daemon.
        return bytearray(output.view())
    mapping.output = output  # Pages that have not been written are still the lease's.
    return memoryview(mapping)[output.offset :]


def hand_made_in(request: dict[str, Any]) -> HandMade:
    tensors = (*request["inputs"], *request.get("outputs", ()))
    regions = [
        str(given[_REGION]) for each in tensors if _REGION in (given := each.get("parameters", ()))
    ]
    return HandMade(regions, "sequence_id" in request.get("parameters", ()))


def translate_inference(request: dict[str, Any], model: str, version: str) -> relay.RelayRequest:
    """Leaves out the raw contents. Raises Untranslatable."""
    translated = relay.RelayRequest()
    message = translated.infer
    try:
        message.model_name, message.model_version = model, version
        if "id" in request:
            message.id = request["id"]
        _add_parameters(message, request.get("parameters", {}), "binary_data_output")
        for tensor in request["inputs"]:
            given = tensor.get("parameters", {})
            if "binary_data_size" not in given and _REGION not in given:
                raise Untranslatable(_IN_JSON)
            added = message.inputs.add(
                name=tensor["name"], datatype=tensor["datatype"], shape=tensor["shape"]
            )
            _add_parameters(added, given, "binary_data_size")
        for tensor in request.get("outputs", ()):
            given = tensor.get("parameters", {})
            if given.get("binary_data") is not (_REGION not in given):
                raise Untranslatable(_IN_JSON)
            _add_parameters(message.outputs.add(name=tensor["name"]), given, "binary_data")
    except (TypeError, ValueError) as error:
        raise Untranslatable(f"gRPC cannot express it: {error}") from None
    return translated


def _add_parameters(message: Any, parameters: dict[str, Any], left_out: str) -> None:
    for name, value in parameters.items():
        if name == left_out:
            continue
        parameter = message.parameters[name]
        if isinstance(value, bool):
            parameter.bool_param = value
        elif isinstance(value, str):
            parameter.string_param = value
        elif isinstance(value, float):
            parameter.double_param = value
        elif name == "sequence_id":
            # Triton reads the signed number as an unsigned one.
            parameter.uint64_param = value
            parameter.int64_param = value - (value >> 63 << 64)
        else:
            parameter.int64_param = value


def inference_response(reply: Reply, request: dict[str, Any], *, is_writable: bool) -> Response:
    message = reply.message
    answer: dict[str, Any] = {"id": message.id} if message.id else {}
    answer["model_name"], answer["model_version"] = message.model_name, message.model_version
    if message.parameters:
        answer["parameters"] = {
            name: getattr(value, value.WhichOneof("parameter_choice") or "string_param")
            for name, value in message.parameters.items()
        }
    outputs = answer["outputs"] = []
    in_regions = [
        each["name"] for each in request.get("outputs", ()) if _REGION in each["parameters"]
    ]
    by_offset: dict[int, bytes | LeasedOutput] = {}
    end = 0
    for index, tensor in enumerate(message.outputs):
        output: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype}
        output["shape"] = tensor.shape[:]
        outputs.append(output)
        if tensor.name not in in_regions:
            content = by_offset[end] = reply.viewed.get(index) or message.raw_output_contents[index]
            byte_size = len(content) if isinstance(content, bytes) else content.byte_size
            output["parameters"] = {"binary_data_size": byte_size}
            end += byte_size
    binary = _Outputs(by_offset, is_writable=is_writable) if end else None
    return Response(rapidjson.dumps(answer).encode(), binary)


def error_response(failed: Failed) -> Response:
    text = rapidjson.dumps({"error": failed.text}).encode()
    return Response(text, status=_STATUSES.get(failed.code, 400))


def refusal_of_stranded(uses: HandMade) -> Response | None:
    for name in uses.regions:
        if name in stranded_regions():
            text = f"Unable to find shared memory region: '{name}', {STRANDED}"
            return Response(rapidjson.dumps({"error": text}).encode(), status=404)
    return None


def translate_region_call(kind: str, name: str, action: str, body: Any) -> relay.RegionCall:
    """`kind` is "system" or "cuda". Raises Untranslatable."""
    request: Any = relay.RegionName(name=name)
    try:
        if action == "register" and kind == "system":
            request = relay.SystemSharedMemoryRegisterRequest(name=name, **rapidjson.loads(body))
        elif action == "register":
            fields = rapidjson.loads(body)
            fields["raw_handle"] = base64.b64decode(fields["raw_handle"]["b64"], validate=True)
            request = relay.CudaSharedMemoryRegisterRequest(name=name, **fields)
    except (KeyError, TypeError, ValueError) as error:
        raise Untranslatable(f"gRPC cannot express it: {error}") from None
    method = f"{kind.title()}SharedMemory{action.title()}"
    return relay.RegionCall(method=method, request=request.SerializeToString())


def registration_over_http(call: relay.RegionCall) -> tuple[str, str, str]:
    """The kind, the name and the body."""
    fields: dict[str, Any]
    if call.method.startswith("System"):
        host = relay.SystemSharedMemoryRegisterRequest.FromString(call.request)
        fields = {"key": host.key, "offset": host.offset, "byte_size": host.byte_size}
        return "system", host.name, rapidjson.dumps(fields)
    gpu = relay.CudaSharedMemoryRegisterRequest.FromString(call.request)
    handle = {"b64": base64.b64encode(gpu.raw_handle).decode()}
    fields = {"raw_handle": handle, "device_id": gpu.device_id, "byte_size": gpu.byte_size}
    return "cuda", gpu.name, rapidjson.dumps(fields)


def region_response(call: relay.RegionCall, response: bytes) -> Response:
    if not call.method.endswith("Status"):
        return Response(b"")
    regions = getattr(relay, f"{call.method}Response").FromString(response).regions
    listed = [
        {field.name: getattr(region, field.name) for field in region.DESCRIPTOR.fields}
        for _, region in sorted(regions.items())
    ]
    return Response(rapidjson.dumps(listed).encode())
