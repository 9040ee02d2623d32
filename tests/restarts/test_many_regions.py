"""After a restart of Triton, registering every lease again must not keep it from answering."""

import contextlib
import threading

from contract.fake_triton import FakeTriton
from support import DEADLINE, wait_until

LEASES = 200


class SlowToRegister(FakeTriton):
    """Takes its time over the regions whose files it is given."""

    def __init__(self, address):
        super().__init__(address, "2.51.0")
        self.slow_keys, self.held = set(), []
        self.go_on = threading.Event()

    def _relay(self, method, request, context):
        if method == "SystemSharedMemoryRegister" and request.key in self.slow_keys:
            self.held.append(request.key)
            assert self.go_on.wait(DEADLINE)
        return super()._relay(method, request, context)


def test_few_leases_register_at_once_and_one_that_is_needed_goes_first(
    make_triton, make_daemon, connect
):
    triton = make_triton(["echo"])
    with contextlib.closing(SlowToRegister(triton.grpc_address)) as front:
        daemon = make_daemon(front.grpc_address)
        wait_until(lambda: daemon.status()["upstream"].get("ready"))
        client = connect(daemon)
        *idle, needed = (client.lease() for _ in range(LEASES))
        front.slow_keys = {f"/{lease.path.name}" for lease in idle}
        try:
            triton.unregister_all()
            wait_until(lambda: len(front.held) >= 8)
            client.assert_works(needed)
            client.assert_works()
            assert len(front.held) == 8
        finally:
            front.go_on.set()
        wait_until(lambda: all(it.registration == "ready" for it in client.status().leases))
        client.assert_works(idle[-1])
        daemon.stop()
