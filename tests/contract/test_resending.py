"""A request that provably never ran is sent once more, and only once.

The fake puts an unregister-all between the sending of a request and its arrival.
"""

from api.client import refused
from contract.releases import Release, on
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["slow"]
pytestmark = on(Release("2.51.0"))


def test_a_request_whose_region_was_gone_runs_once(upstream, direct, client, triton):
    lease = client.lease()

    def unregister_all_once():
        upstream.before_inference = lambda: None
        direct.unregister("")

    upstream.before_inference = unregister_all_once
    client.infer("slow", **lease.io(1))
    assert lease.holds_output(1)
    assert (client.sent_upstream(), len(triton.journal("slow"))) == (2, 1)


def test_a_request_whose_region_is_gone_twice_fails_as_retryable(upstream, direct, client, triton):
    lease = client.lease()
    upstream.before_inference = lambda: direct.unregister("")
    with refused("UPSTREAM_UNAVAILABLE") as error:
        client.infer("slow", **lease.io(1))
    assert (error.outcome, error.settled, error.retryable) == (pb.OUTCOME_NOT_RUN, True, True)
    assert (client.sent_upstream(), len(triton.journal("slow"))) == (2, 0)

    upstream.before_inference = lambda: None
    client.assert_works(lease)
