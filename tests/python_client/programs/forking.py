"""Forks with everything open, and checks both sides. With the argument "gevent", under gevent."""

import sys

if "gevent" in sys.argv:
    from gevent import monkey

    monkey.patch_all()

import os
import warnings

import tensorlease


def reason_of(use):
    try:
        use()
    except tensorlease.Error as error:
        return error.reason, "forked" in str(error)
    return None


def answer(result):
    return int(result["OUTPUT0"][0])


# Since 3.12, Python warns of every fork in a process with threads.
warnings.filterwarnings("ignore", "This process .* is multi-threaded")

client = tensorlease.connect()
slow = client.model("slow")
parent_session = client.session_id
io, raw, ring = slow.lease(), client.lease(100), slow.ring(1)
total = client.model("running_sum").sequence()
total.infer({"INPUT0": [5]})
with slow.lease() as released:
    view = released.infer({"INPUT0": [7] * 4})["OUTPUT0"]
wait, go = os.pipe()

if (child := os.fork()) == 0:
    uses = [io.infer, lambda: io["INPUT0"], raw.read, ring.acquire, lambda: total.infer({})]
    assert [reason_of(use) for use in uses] == [("SESSION_UNKNOWN", True)] * len(uses)
    assert answer(slow.infer({"INPUT0": [1] * 4})) == 1
    assert answer(slow.lease().submit({"INPUT0": [2] * 4}).result()) == 2
    assert client.session_id != parent_session
    os.read(wait, 1)
    assert view.tolist() == [7] * 4, "the parent reused memory that this child can see"
    for closable in (io, raw, ring, total, client):
        closable.__exit__(None, None, None)
    sys.exit()

del view
for _ in range(3):
    with slow.lease() as later:
        later.infer({"INPUT0": [8] * 4})
os.write(go, b".")
assert os.waitpid(child, 0)[1] == 0

assert client.session_id == parent_session
assert answer(io.submit({"INPUT0": [3] * 4}).result()) == 3
assert answer(total.infer({"INPUT0": [1]}, end=True)) == 6
assert raw.id in [lease.id for lease in client.leases()]
print("both sides are well")
