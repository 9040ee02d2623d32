"""Guards what a request costs the daemon. `./dev bench --parts costs` prints today's counts."""

import shutil

import pytest

from costs import counting
from support import BUILD

REQUESTS = 400

# System calls, allocations and hand-offs. How the threads of gRPC's library meet varies, and when
# its clients send pings, so those routes have more slack.
BUDGETS = {
    counting.LANE_TO_HTTP: (7.5, 64, 0.25),
    counting.LANE_TO_GRPC: (15, 121, 2.5),
    counting.GRPC_TO_HTTP: (11, 74, 0.25),
    counting.DROP_IN_TO_HTTP: (11, 123, 0.25),
}


@pytest.mark.parametrize("route", counting.ROUTES, ids=lambda route: route.name)
def test_a_request_stays_within_its_budget(triton, route):
    assert shutil.which("strace"), "./dev test installs strace"
    if not triton.is_loaded("probe"):
        triton.add_model("probe", BUILD / "tests/bench/probe")
    most_calls, most_allocations, most_hand_offs = BUDGETS[route]

    cost = counting.count(triton, route, REQUESTS)

    # It must read and write two sockets, so the lower bounds show that the counters count.
    assert 4 <= cost.system_calls <= most_calls, cost.by_call
    assert 4 <= cost.allocations <= most_allocations
    assert cost.hand_offs <= most_hand_offs
    assert cost.hand_offs >= 0.5 or route.over_http
