"""What makes the daemon an ordinary gRPC server."""

import socket

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from api.client import MIB, refused
from api.grpc_wire import GrpcCall
from api.routes import grpc_only
from api.wire import SERVICE
from support import DEADLINE

pytestmark = grpc_only


def raw_call(client, method, payload):
    stub = client.wire.channel.unary_unary(f"/{SERVICE.full_name}/{method}")
    return GrpcCall(stub.future(payload, timeout=DEADLINE)).result()


def test_standard_health(client):
    health = health_pb2_grpc.HealthStub(client.wire.channel)
    for service in "", SERVICE.full_name:
        answer = health.Check(health_pb2.HealthCheckRequest(service=service), timeout=DEADLINE)
        assert answer.status == answer.SERVING


def test_health_knows_no_other_service(client):
    health = health_pb2_grpc.HealthStub(client.wire.channel)
    with pytest.raises(grpc.RpcError) as refusal:
        health.Check(health_pb2.HealthCheckRequest(service="other"), timeout=DEADLINE)
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND


@pytest.mark.parametrize(("service", "status"), [("", "SERVING"), ("other", "SERVICE_UNKNOWN")])
def test_a_watch_of_health_lasts_until_the_daemon_stops(daemon, service, status):
    with grpc.insecure_channel(daemon.target) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        watch = health_pb2_grpc.HealthStub(channel).Watch(request, timeout=DEADLINE)
        answer = next(watch)
        assert answer.ServingStatus.Name(answer.status) == status
        assert not watch.done()
        daemon.stop()
        with pytest.raises(grpc.RpcError) as ended:
            next(watch)
        assert ended.value.code() != grpc.StatusCode.DEADLINE_EXCEEDED


def test_reflection_describes_the_health_service(client):
    database = ProtoReflectionDescriptorDatabase(client.wire.channel)
    assert "grpc.health.v1.Health" in database.get_services()
    pool = descriptor_pool.DescriptorPool(database)
    assert "Check" in pool.FindServiceByName("grpc.health.v1.Health").methods_by_name


def test_reflection_describes_the_whole_service(client):
    database = ProtoReflectionDescriptorDatabase(client.wire.channel)
    assert SERVICE.full_name in database.get_services()
    service = descriptor_pool.DescriptorPool(database).FindServiceByName(SERVICE.full_name)
    assert list(service.methods_by_name) == list(SERVICE.methods_by_name)


def test_reflection_knows_nothing_else(client):
    pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(client.wire.channel))
    for symbol in "no.Such", "tensorlease.saved.Item":
        with pytest.raises(KeyError):
            pool.FindMessageTypeByName(symbol)


def test_an_unknown_method_is_unimplemented(client):
    with refused("METHOD_UNKNOWN"):
        raw_call(client, "Teleport", b"")


def test_a_malformed_request_fails_its_call(client):
    with refused("INVALID_REQUEST"):
        raw_call(client, "Infer", b"\xff")
    client.assert_works()


def test_a_request_above_64_mib_is_refused(client):
    with refused("LIMIT_EXCEEDED"):
        raw_call(client, "Infer", bytes(65 * MIB))
    client.assert_works()


def test_a_client_that_does_not_speak_grpc_is_dropped(client, daemon):
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.settimeout(DEADLINE)
        stranger.connect(daemon.socket)
        stranger.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        while stranger.recv(4096):
            pass
    client.assert_works()
