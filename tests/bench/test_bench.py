import contextlib
import json
import subprocess

import pytest

from bench import report, turns
from bench.__main__ import PARTS
from bench.by_hand import ByHand, Port
from bench.contenders import IO_INFER, KEPT, REFERENCE
from bench.findings import Findings, Target
from bench.rig import start_triton
from bench.workloads import SIZES, probe
from demo.program import run_program
from support import BUILD, ROOT

TINY = [
    *("--languages=cpp", "--rounds=2", "--turn=0.001", "--clients=2", "--sessions=10"),
    *("--neighbour-mib=8", "--kills=1", "--restarts=1", "--burst=0.2"),
]
# The trained model takes long to load, and tests/trained runs it.
QUICK_PARTS = [part for part in PARTS if part not in ("trained", "video")]


def test_bench_measures_every_contender_and_target_and_leaves_nothing(tmp_path):
    file = tmp_path / "bench.json"
    with run_program("bench", *TINY, f"--parts={','.join(QUICK_PARTS)}", f"--json={file}") as bench:
        with bench.paused_at("round trips of 64 KiB"):
            assert len(bench.family()) >= 9
        output = bench.finish()
    results = json.loads(file.read_text())

    assert list(results) == ["machine", "rounds", "summary", "targets", *QUICK_PARTS]
    assert list(results["round_trips"]) == list(SIZES)
    for trips in results["round_trips"].values():
        assert len(trips) == 19
        assert trips[REFERENCE]["ratio"] == pytest.approx(1)
        for name, trip in trips.items():
            assert trip["requests"] >= 2
            assert 0 < trip["p50_us"] <= trip["p99_us"]
            assert trip["cpu_us"] > 0
            assert output.count(f"| {name} ") >= 3
            assert f" {trip['p50_us']:,.0f} (" in output
    assert len(results["targets"]) == 35
    assert all(f"| {target['what']} " in output for target in results["targets"])
    rows = [
        line.split("|")[1:-1] for line in results["summary"].splitlines() if "`io.infer` " in line
    ]
    ours, *kept = (results["round_trips"]["64 B"][name]["p50_us"] for name in (IO_INFER, *KEPT))
    ratio = ours / min(kept)  # Stalls can make it anything.
    assert rows[0][2].endswith(f" ({ratio:.{3 if ratio < 0.1 else 2}f}) ")
    assert all(cell.strip() for cell in rows[0])
    assert "- Polling changes the round trip " in results["summary"]

    calls = results["leases"]["calls"]
    assert calls["tensorlease, from the pool"] == 0 < calls["tensorlease, cold"]
    assert results["idle"]["threads_with_sessions"] < results["idle"]["threads"] + 10
    assert [row["bound_ms"] for row in results["kills"].values()] == [50, 100]
    restart = results["triton_restart"]
    assert (restart["kills"], restart["bound_ms"]) == (1, 1000)
    assert f" {restart['p50_ms']:.1f} |" in output
    assert list(results["overload"]["phases"]) == ["before", "burst", "just after", "after"]
    assert len(results["concurrency"]) == 6
    for rates in results["concurrency"].values():
        assert list(rates) == ["Triton alone", "Triton's API", "native API"]
        assert all(rate > 0 for rate in rates.values())


def test_bench_compares_round_trips_with_another_checkout(tmp_path):
    (tmp_path / "build").symlink_to(BUILD)
    (tmp_path / "client-stubs").symlink_to(ROOT / "client-stubs")
    file = tmp_path / "bench.json"
    with run_program("bench", *TINY, f"--against={tmp_path}", f"--json={file}") as bench:
        assert "| tritonclient on a stream " in bench.finish()

    ratios = json.loads(file.read_text())["against"]
    assert [len(ratios[size]) for size in SIZES] == [7] * len(SIZES)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--parts=idle,speed"], "'speed' is none of accelerator, "),
        (["--parts=idle", "--docs"], "--docs chooses the parts itself"),
        (["--against=/nowhere"], "run ./dev bench --languages cpp in /nowhere first"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(flags, complaint):
    with run_program("bench", *flags) as bench:
        assert complaint in bench.finish(status=2)


def test_a_stale_answer_stops_the_bench():
    def answers_as_for_the_first_request(work):
        return contextlib.nullcontext(lambda value: work.answers[1])

    with pytest.raises(RuntimeError, match="answered 67 for .*, not 70"):
        turns.compare({"stale": answers_as_for_the_first_request}, probe(64), 1, 0.001)


def test_figures_are_those_of_the_times():
    timing = turns.summarise([[90, 90], [100, 100], [110, 1110]], cpu_seconds=0.003)

    assert (timing.requests, timing.p50_us, timing.cpu_us) == (6, 100, 500)
    assert timing.p99_us == pytest.approx(1060)
    assert timing.spread == pytest.approx((355 - 95) / 100)


@pytest.mark.parametrize(
    ("relation", "bound", "verdict"),
    [
        ("at most", 2, "met"),
        ("at most", 1, "**missed**: large"),
        ("at least", 1, "**missed**: small"),
        ("at least", 3, "**missed**"),
    ],
)
def test_a_verdict_names_the_cases_that_miss(relation, bound, verdict):
    target = Target("A ratio", relation, bound, "x", {"small": 0.5, "large": 2.0})

    row = report.markdown("a machine", 1, [Findings(None, [], [target])]).splitlines()[-1]

    cells = [cell.strip() for cell in row.strip("|").split("|")]
    assert cells == ["A ratio", f"{relation} {bound}x", "0.50 to 2x", verdict]


def test_new_results_replace_the_old_and_keep_the_prose(tmp_path):
    page = tmp_path / "performance.md"
    original = (ROOT / "docs/performance.md").read_text()
    page.write_text(original)

    report.replace_results(page, "New figures.")

    before, after = original.partition(report.BEGIN)[0], original.partition(report.END)[2]
    assert page.read_text() == f"{before}{report.BEGIN}\n\nNew figures.\n\n{report.END}{after}"


def test_no_two_replies_are_the_same():
    with start_triton() as triton, Port("gRPC", triton.grpc_address).connect() as client:
        by_hand = ByHand(Port("gRPC", triton.grpc_address), client, probe(64))
        with by_hand.region():
            first, second = (
                client.infer("probe", by_hand.inputs, outputs=by_hand.outputs).get_response()
                for _ in range(2)
            )
    assert first != second


def test_dev_runs_the_bench_when_no_language_needs_a_toolchain():
    without_building = """
        set -euo pipefail
        source scripts/languages.sh && source scripts/bench.sh
        setup_triton() { :; }; configure_with_tests() { :; }; build_daemon() { :; }; build() { :; }
        run_module() { if [[ $2 == --print-needs ]]; then echo cpp; else echo "$@"; fi; }
        build_folder=. command_bench --parts=idle
    """
    ran = subprocess.check_output(["bash", "-c", without_building], cwd=ROOT, text=True)

    assert ran == "bench --parts=idle --languages=cpp\n"
