"""Making and recognising a request that its caller has given up, and Triton has not."""

from api.client import refused
from tensorlease.v1 import tensorlease_pb2 as pb


def time_out(client, gate, lease, value):
    """Leaves a timed-out request at the gate, and returns its number and its error."""
    for number in range(1, 10):
        with refused("TIMEOUT") as error:
            options = {"number": number, "timeout_us": 20_000 * 2**number}
            client.infer("slow", **lease.io(value), parameters=gate.parameters, **options)
        # On a busy machine it may expire before it is sent.
        if error.outcome != pb.OUTCOME_NOT_RUN:
            gate.wait_for_arrival()
            return number, error
    raise AssertionError("no request was sent")


def assert_unsettled(client, number):
    with refused("TIMEOUT"):
        client.call("Settle", number=number, timeout_us=20_000)
