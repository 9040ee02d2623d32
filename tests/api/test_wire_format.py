"""Our declaration of Triton's wire format agrees with NVIDIA's own, in tritonclient."""

import subprocess

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from tritonclient.grpc import service_pb2

from support import ROOT

FILES = ["model_config.proto", "inference.proto", "model_control.proto"]
# Messages that we declare once for several calls, and one of Triton's that each stands for.
STANDS_FOR = {
    "inference.Empty": "inference.ServerLiveRequest",
    "inference.ModelName": "inference.ModelConfigRequest",
    "inference.Verdict": "inference.ModelReadyResponse",
    "inference.RegionName": "inference.CudaSharedMemoryUnregisterRequest",
    "inference.RegionStatusResponse": "inference.SystemSharedMemoryStatusResponse",
    "inference.RepositoryModelRequest": "inference.RepositoryModelLoadRequest",
    "inference.SettingsRequest": "inference.LogSettingsRequest",
    "inference.TraceSettings": "inference.TraceSettingRequest",
}


@pytest.fixture(scope="module")
def our_messages(tmp_path_factory):
    compiled = tmp_path_factory.mktemp("proto") / "descriptors"
    sources = [f"inference/{name}" for name in FILES]
    subprocess.run(["protoc", f"-o{compiled}", *sources], cwd=ROOT / "proto", check=True)
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file:
        pool.Add(file)
    files = map(pool.FindFileByName, sources)
    return [message for file in files for message in file.message_types_by_name.values()]


def wire_type(field):
    # Text and bytes are the same on the wire.
    kind = field.TYPE_BYTES if field.type == field.TYPE_STRING else field.type
    return kind, field.is_repeated


def assert_same(ours, theirs):
    for field in ours.fields:
        other = theirs.fields_by_number[field.number]
        assert wire_type(field) == wire_type(other), field.full_name
        assert field.name == other.name or ours.full_name in STANDS_FOR, field.full_name
        if field.enum_type:
            values = [{v.name: v.number for v in f.enum_type.values} for f in (field, other)]
            assert values[0] == values[1], field.full_name
        if field.message_type:
            assert_same(field.message_type, other.message_type)


def test_every_field_has_tritons_number_name_and_type(our_messages):
    assert len(our_messages) > len(STANDS_FOR)
    for ours in our_messages:
        name = STANDS_FOR.get(ours.full_name, ours.full_name)
        assert_same(ours, service_pb2.DESCRIPTOR.pool.FindMessageTypeByName(name))
