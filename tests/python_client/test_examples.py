"""The examples, and the code in the README and the manual, do what they say."""

import contextlib
import http.client
import re
import socket

import pytest

from python_client.helpers import PACKAGE, readme_example, run_python
from support import DEADLINE, ROOT

SUM, DIFFERENCE = list(range(1, 17)), list(range(-1, 15))
EXAMPLES = {
    "basic": (["simple"], [f"sum {SUM}", f"difference {DIFFERENCE}"]),
    "grpc_only": (["simple"], [f"OUTPUT0 {SUM}", f"OUTPUT1 {DIFFERENCE}"]),
    "camera_ring": (["image_sum"], [f"brightness {frame}" for frame in range(12)]),
    "detect_and_classify": (
        ["detector", "image_sum"],
        [
            f"{count} crops {[192 * box + 96 for box in range(count)]}"
            for count in (3, 0, 21, 70)
            for _ in ("array", "lease")
        ],
    ),
    "pipeline": (
        ["detector", "box_sums"],
        ["3 boxes [6.0, 22.0, 38.0]", "0 boxes []", "1000 boxes [6.0, 22.0, 38.0]"],
    ),
    "sequence": (["running_sum"], ["so far 1", "so far 3", "so far 6", "in all 10"]),
    "stream": (["repeat"], ["part 0", "part 1", "part 2", "stopped at 2"]),
}


PROGRAMS = {path.stem for path in PACKAGE.glob("examples/*.py")} - {"fastapi_stream"}


@pytest.mark.parametrize("name", sorted(PROGRAMS))
def test_an_example_gives_right_answers(daemon, triton, name):
    models, expected = EXAMPLES[name]
    triton.load(*models)
    assert run_python(daemon, PACKAGE / f"examples/{name}.py") == expected
    daemon.wait_until_empty()


def test_the_readme_gives_right_answers(daemon, triton):
    triton.load("simple")
    lines = run_python(daemon, "-c", readme_example())
    assert [set(line.strip("[]").split()) for line in lines] == [{"2"}, {"10"}, {"11"}, {"12"}]


def test_the_manual_prints_what_its_comments_show(daemon, triton):
    manual = (ROOT / "docs/python.md").read_text()
    program = "".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    shown = re.findall(r"print\(.*  # (.*)", program)
    assert shown
    triton.load(*set(re.findall(r'\.model\("(\w+)"\)', program)))
    assert run_python(daemon, "-c", program) == shown
    daemon.wait_until_empty()


def test_the_web_service_streams_text_and_stops_the_model_when_its_caller_hangs_up(
    spawn, triton, wait_until
):
    @contextlib.contextmanager
    def generate(count):
        caller = http.client.HTTPConnection(*listener.getsockname(), timeout=DEADLINE)
        with contextlib.closing(caller):
            caller.request("GET", f"/generate?count={count}")
            with caller.getresponse() as response:
                yield response

    triton.load("repeat")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        spawn(
            *("-m", "uvicorn", "--app-dir", PACKAGE / "examples", "--fd", listener.fileno()),
            "fastapi_stream:app",
            pass_fds=[listener.fileno()],
        )
        with generate(-1) as endless:
            assert [endless.readline() for _ in range(2)] == [b"token 0\n", b"token 1\n"]
        wait_until(lambda: triton.journal("repeat")[-1]["event"] == "cancelled", "it to stop")
        with generate(3) as whole:
            assert whole.read() == b"token 0\ntoken 1\ntoken 2\n"
        with generate(2**40) as refused:
            assert refused.read().startswith(b"error: tensor 'COUNT'")
