"""Requests that end in given ways, and what the daemon then says of them."""

from api.client import SECOND_US, refused
from support import wait_until
from support.daemon import PATIENTLY

FOUR = {"INPUT0": [1] * 4}
THREE = {"INPUT0": [1] * 3}


def time_out(client, gate, count):
    for _ in range(count):
        with refused("TIMEOUT"):
            client.infer("slow", FOUR, parameters=gate.parameters, timeout_us=SECOND_US // 20)


def send_wrong_shapes(client, count):
    for _ in range(count):
        with refused("TENSOR_MISMATCH"):
            client.infer("slow", THREE)


def close_seven_of_nine_streams(client, triton):
    """The model is silent until they are cancelled, since otherwise Triton could crash."""
    for _ in range(2):
        assert len(list(client.stream("repeat", {"COUNT": [2]}))) == 2
    with triton.gate() as gate:
        for _ in range(7):
            held = {"second_gate": str(gate.path)}
            stream = client.stream("repeat", {"COUNT": [-1]}, parameters=held)
            next(stream)
            stream.cancel()
        wait_until(lambda: not model_status(client, "repeat").traffic.in_flight, "the calls to end")

    def has_stopped():
        return sum(entry["event"] == "cancelled" for entry in triton.journal("repeat")) >= 7

    wait_until(has_stopped, "the model to stop")


def model_status(client, name):
    return next((model for model in client.status().models if model.name == name), None)


def endings(traffic):
    """The counts that are not 0."""
    return {field.name: count for field, count in traffic.total.ListFields()}


def verdict(daemon):
    result = daemon.run("status", PATIENTLY)
    line = result.stdout.partition("\n")[0]
    assert result.returncode == (0 if line.startswith("HEALTHY") else 1), result
    return line
