"""The examples, and the code in the README, do what they say."""

import pytest

from python_client.helpers import PACKAGE, readme_example, run_python

SUM, DIFFERENCE = list(range(1, 17)), list(range(-1, 15))
EXAMPLES = {
    "basic": (["simple"], [f"sum {SUM}", f"difference {DIFFERENCE}"]),
    "grpc_only": (["simple"], [f"OUTPUT0 {SUM}", f"OUTPUT1 {DIFFERENCE}"]),
    "camera_ring": (["image_sum"], [f"brightness {frame}" for frame in range(12)]),
    "pipeline": (
        ["detector", "box_sums"],
        ["3 boxes [6.0, 22.0, 38.0]", "0 boxes []", "1000 boxes [6.0, 22.0, 38.0]"],
    ),
    "sequence": (["running_sum"], ["so far 1", "so far 3", "so far 6", "in all 10"]),
    "stream": (["repeat"], ["part 0", "part 1", "part 2", "stopped at 100"]),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in PACKAGE.glob("examples/*.py")))
def test_an_example_gives_right_answers(daemon, triton, name):
    models, expected = EXAMPLES[name]
    triton.load(*models)
    assert run_python(daemon, PACKAGE / f"examples/{name}.py") == expected
    daemon.wait_until_empty()


def test_the_readme_gives_right_answers(daemon, triton):
    triton.load("simple")
    lines = run_python(daemon, "-c", readme_example())
    assert [set(line.strip("[]").split()) for line in lines] == [{"2"}, {"10"}, {"11"}, {"12"}]
