"""A newer Triton gives up its ports when it is told to stop, and still runs what it has."""

import contextlib
import socket

import pytest

from api.unsettled import assert_unsettled
from contract.fake_triton import FakeTriton
from support import DEADLINE, wait_until
from support.process import reserve_port

VERSION = "2.71.0", ["--allow-client-shm=true"]


@pytest.mark.parametrize("ending", ["cancelled", "broken"])
def test_only_the_triton_that_had_a_request_can_vouch_for_its_end(
    make_triton, make_daemon, connect, triton, ending
):
    old = make_triton(["slow"])
    gate = old.gate()
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(reserve_port())
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        address = f"127.0.0.1:{port.getsockname()[1]}"

        def serve(real):
            fake = FakeTriton(real.grpc_address, *VERSION, address=address)
            return stack.enter_context(contextlib.closing(fake))

        front = serve(old)
        stack.callback(gate.open)
        daemon = make_daemon(address)
        wait_until(lambda: daemon.status()["upstream"].get("ready"))
        client = connect(daemon)
        lease = client.lease()
        call = client.hold(gate, "slow", **lease.io(111), number=1)
        if ending == "cancelled":
            call.cancel()
            assert front.cancelled.wait(DEADLINE)

        front.stop_listening()
        serve(triton)
        wait_until(lambda: len(triton.registrations(daemon.region_prefix)) == 2)
        wait_until(lambda: client.lease_status(lease).registration == "ready")
        client.assert_works()
        assert_unsettled(client, 1)

        gate.open()
        wait_until(lambda: lease.holds_output(111), "the old Triton's late write")
        old.kill()
        client.call("Settle", number=1)
        client.assert_works(lease)
        daemon.stop()
