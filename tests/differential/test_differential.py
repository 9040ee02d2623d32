"""The first seeds. `./dev soak differential` runs thousands."""

from dataclasses import replace
from pathlib import Path

import pytest

from api.tensors import as_array
from differential import cases
from differential.calls import Failure, Output, Request, Response, one_number
from differential.compare import check, compare, differences, start_servers
from differential.configs import Model, Tensor
from differential.differences import ALLOWED
from differential.traffic import Outcome, burst, one_by_one

SEEDS = range(2 * len(cases.KINDS))
ANSWER = Response("model", "1", "", {"OUTPUT0": Output("INT32", (1,), bytes(4))}, {})
REFUSAL = Failure("Triton's words", "INVALID_ARGUMENT")


@pytest.fixture(scope="module")
def servers():
    with start_servers() as started:
        yield started


@pytest.mark.parametrize("seed", SEEDS, ids=lambda it: f"{it}-{cases.kind_of(it).__name__}")
def test_every_api_and_route_answers_as_triton_does(servers, seed):
    if report := check(servers, seed):
        pytest.fail(report, pytrace=False)


def test_a_cache_hit_may_bring_outputs_that_were_not_asked_for(servers):
    declared = [[Tensor(f"{kind}0"), Tensor(f"{kind}1")] for kind in ("INPUT", "OUTPUT")]
    model = Model("cached_pair", "", cases.CACHE, 0, *declared)
    both = Request(model.name, {"INPUT0": as_array([1]), "INPUT1": as_array([2])})
    one = [replace(both, outputs=["OUTPUT0"], shared_memory=shared) for shared in (False, True)]

    assert compare(servers, cases.Case([model], [both, *one], one_by_one)) == []


@pytest.mark.parametrize(
    ("tritons", "ours", "native", "malformed", "allowed"),
    [
        (REFUSAL, replace(REFUSAL, code="UPSTREAM_REJECTED"), True, False, True),
        (REFUSAL, replace(REFUSAL, code="INTERNAL"), False, False, False),
        (REFUSAL, Failure("our words"), True, True, True),
        (REFUSAL, Failure("our words"), True, False, False),
        (REFUSAL, Failure("our words"), False, True, False),
        (ANSWER, REFUSAL, True, True, False),
        (ANSWER, replace(ANSWER, version="2"), True, False, False),
    ],
)
def test_only_the_listed_differences_pass(tritons, ours, native, malformed, allowed):
    case = cases.Case([Model("model")], [one_number("model", 1, malformed=malformed)], burst)

    found = differences(case, Outcome([[tritons]]), Outcome([[ours]]), native)

    assert (found == []) == allowed


def test_the_manual_lists_the_same_differences():
    manual = (Path(__file__).parents[2] / "docs/guarantees.md").read_text()
    section = manual.split("## Never worse than Triton alone")[1].split("\n## ")[0]

    assert [line[2:] for line in section.splitlines() if line.startswith("- ")] == list(ALLOWED)
