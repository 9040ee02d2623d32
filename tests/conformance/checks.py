"""What several files of scenarios ask of a library or of the daemon."""

from conformance.driver import refused
from conformance.tensors import four, same


def assert_echo(result, value):
    assert same(result["OUTPUT0"], four(value)["INPUT0"]), (value, result)


def assert_echoes(infer, inputs):
    assert same(infer(inputs)["OUTPUT0"], inputs["INPUT0"])


def cancel(lease, gate):
    """Abandons a request once the model has it."""
    running = lease.start("run", options={"parameters": gate.parameters})
    gate.wait_for_arrival()
    running.give_up()
    with refused("CANCELLED"):
        running.reply()


def counted(daemon, *names):
    """The sum of these counters of the daemon."""
    counters = daemon.status().get("counters", {})
    return sum(int(counters.get(name, 0)) for name in names)


def of_session(daemon, name):
    """A figure of the oldest session."""
    return int(daemon.status()["sessions"][0].get(name, 0))
