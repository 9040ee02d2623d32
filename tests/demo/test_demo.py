import os
import re
import signal

import pytest

from demo.program import run_program


def test_demo_tells_the_whole_story_and_leaves_nothing():
    with run_program("demo") as demo:
        with demo.paused_at("before and after"):
            assert len(demo.family()) >= 3
        output = demo.finish()

    before_kill, after_kill = output.split("kill -9")
    assert re.search(r"sum +1 +2 +3 .* 16\n +difference +-1 +0 +1 .* 14\n", before_kill)
    assert before_kill.count("30 right answers") == 2
    assert "bytes spared the sockets: 186,624,000 in" in before_kill
    assert "100 right answers" in before_kill
    assert "registrations with Triton: 1\n" in before_kill
    assert "cam-yard" in before_kill.split("$ tensorlease status")[1]
    assert "files in /dev/shm: 1\n   regions in Triton: 1\n" in before_kill
    assert "files in /dev/shm: 0\n   regions in Triton: 0\n" in after_kill


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl_c", "sigterm"])
def test_interrupted_demo_leaves_nothing(number):
    with run_program("demo") as demo:
        with demo.paused_at("Stream"):
            os.killpg(demo.process.pid, number)
        assert "Stopped" not in demo.finish(status=128 + number)
