"""`model.infer` reuses leases and encoded pieces of requests, which must change no answer."""

import gc
import weakref

import numpy as np
import pytest

from python_client.helpers import refused
from support.repository import identity_config

COUNTS = pytest.mark.parametrize(
    "count", [0, 4, 100_000, 2_200_000], ids=["empty", "inline", "leased", "large"]
)


def echoed(model, array):
    return model.infer({"INPUT0": array})["OUTPUT0"]


@COUNTS
def test_each_call_sends_its_own_values_however_they_lie(model, count):
    identity = model("identity_int32")
    values = np.arange(2 * count, dtype=np.int32)
    for array in (np.zeros(count, np.int32), values[:count], values[::-2], values[count:]):
        np.testing.assert_array_equal(echoed(identity, array), array)


def test_values_that_need_converting_are_checked_every_time(model):
    identity = model("identity_int32")
    assert echoed(identity, np.array([7], np.int64)).tolist() == [7]
    with refused("TENSOR_MISMATCH"):
        echoed(identity, np.array([2**40], np.int64))


def test_an_array_in_a_lease_is_still_used_in_place(client, model):
    identity, count = model("identity_int32"), 100_000
    with client.lease(4 * count) as lease:
        echoed(identity, np.ones(count, np.int32))
        client.trim()
        lease.array(np.int32).fill(2)
        result = identity.infer({"INPUT0": lease.array(np.int32)}, inline=["OUTPUT0"])
        assert result["OUTPUT0"].tolist() == [2] * count
        # The lease that was trimmed may still be draining.
        assert [it.id for it in client.leases() if it.state == "leased"] == [lease.id]


def test_a_reload_with_another_type_is_noticed(model, triton):
    changing = model(triton.add_model("python_retyped", identity_config("INT32")))
    assert echoed(changing, np.ones(4, np.int32)).dtype == np.int32
    triton.add_model("python_retyped", identity_config("INT64"))
    result = echoed(changing, np.ones(4, np.int32))
    assert (result.dtype, result.tolist()) == (np.int64, [1] * 4)


@COUNTS
def test_the_callers_array_is_not_kept(model, count):
    identity, array = model("identity_int32"), np.ones(count, np.int32)
    echoed(identity, array)
    alive = weakref.ref(array)
    del array
    gc.collect()
    assert alive() is None
