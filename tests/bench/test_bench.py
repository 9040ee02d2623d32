import contextlib
import json

import pytest

from bench import round_trips
from bench.contenders import REFERENCE, expected_answer
from demo.program import run_program

TINY = ["--rounds=2", "--turn=0.001", "--kills=1", "--restarts=1", "--burst=0.2"]


def test_bench_measures_every_contender_and_bound_and_leaves_nothing(tmp_path):
    file = tmp_path / "bench.json"
    with run_program("bench", *TINY, f"--json={file}") as bench:
        with bench.paused_at("killed clients"):
            assert len(bench.family()) >= 4
        output = bench.finish()
    results = json.loads(file.read_text())

    assert list(results["round_trips"]) == ["64 B", "64 KiB", "588 KiB", "6 MB", "19 MB"]
    for trips in results["round_trips"].values():
        assert len(trips) == 11
        assert trips[REFERENCE]["ratio"] == pytest.approx(1)
        for name, trip in trips.items():
            assert trip["requests"] >= 2
            assert 0 < trip["p50_us"] <= trip["p99_us"]
            assert output.count(f"| {name} ") == 3
            assert f" {trip['p50_us']:,.0f} (" in output
    assert [row["bound_ms"] for row in results["kills"].values()] == [50, 100]
    restart = results["triton_restart"]
    assert (restart["kills"], restart["bound_ms"]) == (1, 1000)
    assert restart["p50_ms"] > 0
    assert f" {restart['p50_ms']:.1f} |" in output
    assert list(results["overload"]["phases"]) == ["before", "burst", "just after", "after"]


def test_a_stale_answer_stops_the_bench():
    def answers_as_for_the_first_request(size):
        return contextlib.nullcontext(lambda value: expected_answer(size, 1))

    with pytest.raises(RuntimeError, match="answered 67 for 64 bytes, not 70"):
        round_trips.measure({REFERENCE: answers_as_for_the_first_request}, 64, 1, 0.001)


def test_figures_are_those_of_the_times():
    trip = round_trips.summarise([[90, 90], [100, 100], [110, 1110]], reference_us=200)

    assert (trip.requests, trip.p50_us, trip.ratio) == (6, 100, 0.5)
    assert trip.p99_us == pytest.approx(1060)
    assert trip.spread == pytest.approx((355 - 95) / 100)
