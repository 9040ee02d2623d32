"""When a cached output does not fit its slice, Triton puts it elsewhere and reports success."""

import numpy as np
import pytest

from api.client import refused
from api.routes import both_ports
from api.tensors import strings
from support import Triton
from support.repository import identity_config

LONG = b"a long answer"


@pytest.fixture(scope="module")
def triton():
    with Triton(args=["--cache-config=local,size=1048576"]) as server:
        cache = "response_cache { enable: true }"
        server.add_model("cached_bytes", identity_config("BYTES", python=True) + cache)
        server.add_model("cached_numbers", identity_config("INT32") + cache)
        yield server


@both_ports
@pytest.mark.parametrize("long", [LONG, b"\xff not UTF-8 \xfe"])
def test_a_cached_string_that_does_not_fit_is_not_taken_for_the_last_answer(client, long):
    lease = client.lease()
    room = [lease.room("OUTPUT0", 0, 10)]
    assert client.infer("cached_bytes", {"INPUT0": strings(long)})["OUTPUT0"].tolist() == [long]
    assert client.infer("cached_bytes", {"INPUT0": strings(b"dog")}, room)["OUTPUT0"].tolist() == [
        b"dog"
    ]
    with refused("OUTPUT_TOO_SMALL") as error:
        client.infer("cached_bytes", {"INPUT0": strings(long)}, room)
    assert (error.tensor, error.needed_byte_size) == ("OUTPUT0", 4 + len(long))


@both_ports
def test_cached_numbers_are_written_if_they_fit_and_refused_if_not(client):
    lease, inputs = client.lease(), {"INPUT0": np.arange(8, dtype=np.int32)}
    client.infer("cached_numbers", inputs)
    with refused("OUTPUT_TOO_SMALL") as error:
        client.infer("cached_numbers", inputs, [lease.room("OUTPUT0", 0, 16)])
    assert error.needed_byte_size == 32
    result = client.infer("cached_numbers", inputs, [lease.room("OUTPUT0", 0, 32)])
    assert result["OUTPUT0"].tolist() == list(range(8))
