import os
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

ROW = np.arange(16, dtype="i4").reshape(1, 16)
FOUR = np.arange(4, dtype="i4")


def test_outputs_are_printed(infer):
    result = infer("optional", {"INPUT0": FOUR, "INPUT1": [1, 1, 1, 1]})
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "OUTPUT0  INT32  [4]",
        "[1, 2, 3, 4]",
        "OUTPUT1  INT32  [4]",
        "[-1, 0, 1, 2]",
    ]


@pytest.mark.parametrize(
    ("datatype", "array", "text"),
    [
        ("bool", [True, False], "[true, false]"),
        ("uint64", np.array([2**64 - 1], "u8"), "[18446744073709551615]"),
        ("fp32", np.array([0.1, -np.inf, 1e-45], "f4"), "[0.1, -inf, 1e-45]"),
        ("bf16", [1.5], "[1.5]"),
        ("bytes", ['é"\\'.encode(), b"\x1b[2J\n\xff"], r'["é\"\\", "\x1b[2J\x0a\xff"]'),
    ],
)
def test_values_are_printed_exactly_and_as_plain_text(infer, datatype, array, text):
    assert infer(f"identity_{datatype}", {"INPUT0": array}).stdout.splitlines()[1:] == [text]


def test_only_the_outputs_asked_for_are_saved(outputs):
    inputs = {"INPUT0": ROW, "INPUT1": 3 * ROW}
    assert outputs("simple", inputs).keys() == {"OUTPUT0", "OUTPUT1"}
    [(name, array)] = outputs("simple", inputs, "--output", "OUTPUT1").items()
    assert name == "OUTPUT1"
    assert_array_equal(array, -2 * ROW, strict=True)


def test_flags_may_come_between_the_inputs(run, daemon, triton, tmp_path):
    triton.load("simple")
    np.save(tmp_path / "a=b.npy", ROW)
    arguments = ["simple", "INPUT0=a=b.npy", "--output", "OUTPUT0", "INPUT1=a=b.npy"]
    result = run("infer", "--socket", daemon.socket, *arguments)
    assert result.stdout == f"OUTPUT0  INT32  [1, 16]\n{(2 * ROW).tolist()}\n"


def test_optional_inputs_and_absent_outputs_are_left_out(outputs):
    assert_array_equal(outputs("optional", {"INPUT0": FOUR})["OUTPUT0"], FOUR)
    assert outputs("moody", {"INPUT0": [2]}).keys() == {"OUTPUT0"}


def test_a_version_can_be_chosen(outputs):
    for version in (1, 2):
        saved = outputs("versions", {"INPUT0": [21]}, "--model-version", str(version))
        assert saved["OUTPUT0"].tolist() == [21 * version]


def test_tensor_names_cannot_escape_the_folder(outputs, triton, tmp_path):
    absolute = f"{tmp_path}/absolute"
    stems = {"a": "a", "a=b:0": "a=b:0", "c/d": "c%2Fd", "../up": "%2E.%2Fup"}
    stems[absolute] = absolute.replace("/", "%2F")
    config = 'backend: "echo"\n'
    for name in stems:
        for side in ("input", "output"):
            config += f'{side} {{ name: "{name}" data_type: TYPE_INT32 dims: [1] }}\n'
    model = triton.add_model("escaping_names", config)
    inputs = {name: [number] for number, name in enumerate(stems)}
    saved = {stem: array.tolist() for stem, array in outputs(model, inputs).items()}
    assert saved == {stems[name]: values for name, values in inputs.items()}
    assert {file.name for file in tmp_path.iterdir() if "input" not in file.name} == {"out"}


def test_a_link_in_the_folder_is_replaced_not_followed(outputs, tmp_path):
    (tmp_path / "precious").write_text("kept")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/OUTPUT0.npy").symlink_to(tmp_path / "precious")
    assert_array_equal(outputs("echo", {"INPUT0": FOUR})["OUTPUT0"], FOUR)
    assert (tmp_path / "precious").read_text() == "kept"


def test_a_folder_that_cannot_be_made_is_found_before_the_model_runs(infer, triton):
    result = infer("moody", {"INPUT0": [1]}, "--save", "input0.npy/out")
    assert result.returncode == 1
    assert "cannot save to 'input0.npy/out': Not a directory" in result.stderr
    assert triton.journal("moody") == []


def test_a_failed_save_leaves_no_partial_file(infer, tmp_path):
    (tmp_path / "out/OUTPUT0.npy").mkdir(parents=True)
    result = infer("echo", {"INPUT0": FOUR}, "--save", "out")
    assert result.returncode == 1
    assert "cannot save to 'out/OUTPUT0.npy': Is a directory" in result.stderr
    assert os.listdir(tmp_path / "out") == ["OUTPUT0.npy"]


def test_tensors_may_be_larger_than_a_request(outputs, daemon):
    array = np.arange(17_000_001, dtype="i4")
    assert array.nbytes > 64 << 20
    assert np.array_equal(outputs("echo", {"INPUT0": array})["OUTPUT0"], array)
    daemon.wait_until_empty()


def test_several_large_outputs_are_told_apart(outputs):
    count = 400_001
    saved = outputs("detector", {"COUNT": [count]})
    assert_array_equal(saved["BOXES"], np.arange(4 * count).reshape(count, 4))
    assert_array_equal(saved["LABELS"], np.arange(count))


def test_each_response_of_a_decoupled_model_is_saved(outputs):
    assert outputs("repeat", {"COUNT": [0]}) == {}
    saved = outputs("repeat", {"COUNT": [3], "SIZE": [5_000_000]})
    assert len(saved) == 6
    for index in range(3):
        assert saved[f"INDEX.{index}"].tolist() == [index]
        assert_array_equal(saved[f"PAYLOAD.{index}"], np.full(5_000_000, index))


def test_a_plain_request_to_an_iterative_sequence_gets_every_response(outputs, triton):
    triton.load("countdown")
    saved = outputs("countdown", {"INPUT0": [3]})
    assert [saved[f"OUTPUT0.{index}"].item() for index in range(3)] == [3, 2, 1]


def test_responses_before_an_error_are_printed(infer):
    result = infer("repeat", {"COUNT": [5], "FAIL_AT": [2]}, "--output", "INDEX")
    assert result.returncode == 1
    assert result.stdout == "".join(f"# response {n}\nINDEX  INT32  [1]\n[{n}]\n" for n in (0, 1))
    assert result.stderr.startswith("tensorlease: ")


@pytest.mark.parametrize("sigpipe_kills", [True, False])
def test_a_reader_that_leaves_stops_an_endless_model(infer, triton, wait_until, sigpipe_kills):
    with subprocess.Popen(["head", "-1"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as head:
        infer("repeat", {"COUNT": [-1]}, stdout=head.stdin, restore_signals=sigpipe_kills)
        assert head.stdout.read() == b"# response 0\n"
    wait_until(lambda: triton.journal("repeat")[-1]["event"] == "cancelled")


@pytest.mark.parametrize("given", ["500ms", "1.5s"])
def test_a_timeout_ends_the_wait_and_is_quoted(infer, triton, given):
    with triton.gate("slow"):
        result = infer("slow", {"INPUT0": FOUR}, "--timeout", given)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"timeout of {given} passed" in result.stderr


def test_split_takes_any_number_of_rows(infer, outputs):
    rows = np.arange(21, dtype="f4").reshape(21, 1)
    refused = infer("scalar", {"INPUT0": rows})
    assert refused.returncode == 1
    assert "[21, 1]" in refused.stderr
    assert "--split" in refused.stderr
    for some in (rows, rows[:0]):
        saved = outputs("scalar", {"INPUT0": some}, "--split")
        assert_array_equal(saved["OUTPUT0"], some, strict=True)


def test_headers_reach_triton(make_daemon, make_triton):
    patterns = [f"--{route}-header-forward-pattern=^x-" for route in ("grpc", "http")]
    triton = make_triton(["moody"], args=patterns)
    headers = ["--header", "x-tenant=blue", "--header", "x-key=a=b: c"]
    assert make_daemon(triton).run("infer", "moody", *headers, "INPUT0=1").returncode == 0
    [request] = triton.journal("moody")
    assert request["parameters"] == {"x-tenant": "blue", "x-key": "a=b: c"}


@pytest.mark.parametrize(
    ("inputs", "flags", "cause"),
    [
        ({}, [], "needs the input 'INPUT0', INT32 [1]"),
        ({"INPUT0": "[1,"}, ["2]"], "put a value with spaces in quotes"),
        ({"input0": [1]}, [], "no input 'input0'. Did you mean 'INPUT0'?"),
        ({}, ["a.npy"], "'a.npy' is not NAME=FILE or NAME=VALUE. Write one like 'INPUT0=file.npy'"),
        ({"INPUT0": [1]}, ["INPUT0=a.npy"], "'INPUT0' is given twice"),
        ({"INPUT0": [1, 2]}, [], "[2]"),
        ({"INPUT0": [1]}, ["--output", "EVEN"], "'EVEN'"),
        ({"INPUT0": [1]}, ["--header", "content-length=1"], "content-length"),
        ({"INPUT0": [-1]}, [], "-1 is negative"),
    ],
)
def test_a_refusal_names_the_cause(infer, inputs, flags, cause):
    result = infer("moody", inputs, *flags)
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr
