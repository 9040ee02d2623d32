"""Inputs that are written on the command line."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.repository import identity_config


@pytest.fixture
def sent(outputs):
    return lambda model, text: outputs(model, {"INPUT0": text})["OUTPUT0"]


@pytest.mark.parametrize(
    ("datatype", "text", "expected"),
    [
        ("bool", "true", np.array([True])),
        ("bool", "[True, false, 1, 0]", np.array([True, False, True, False])),
        ("int32", "-3", np.array([-3], "i4")),
        ("int32", "[1,2.0,\n 1e3]", np.array([1, 2, 1000], "i4")),
        ("int32", "[]", np.array([], "i4")),
        ("int64", f"[{-(2**63)}, {2**53 + 1}]", np.array([-(2**63), 2**53 + 1], "i8")),
        ("uint64", str(2**64 - 1), np.array([2**64 - 1], "u8")),
        ("fp32", "[.1, -inf, nan]", np.array([0.1, -np.inf, np.nan], "f4")),
        ("fp32", "[3.4028235e+38, 1e-45, 1e-60]", np.array([3.4028235e38, 1e-45, 0], "f4")),
        ("fp16", "[2049, 2051, 65519]", np.array([2048, 2052, 65504], "f2")),
        ("bf16", "[0.1, 257]", np.array([0.10009765625, 256], "f4")),
        ("bytes", '["a, b", "\\u00e9\\n", ""]', np.array([b"a, b", "é\n".encode(), b""])),
    ],
)
def test_a_value_gets_the_models_type(sent, datatype, text, expected):
    assert_array_equal(sent(f"identity_{datatype}", text), expected, strict=True)


@pytest.mark.parametrize(("bits", "least", "most"), [(16, -9, 4), (32, -47, 38), (64, -320, 308)])
def test_floats_are_rounded_as_numpy_rounds_them(sent, bits, least, most):
    random = np.random.default_rng(1)
    doubles = random.choice([-1, 1], 2000) * 10 ** random.uniform(least, most, 2000)
    result = sent(f"identity_fp{bits}", str(doubles.tolist()))
    assert result.tobytes() == doubles.astype(f"float{bits}").tobytes()


@pytest.mark.parametrize(
    "text",
    ["Once upon", "", "12", "true", '"é" = b', "and/or", "/draw a cat", "data", "a" * 5000],
    ids=lambda text: text[:12],
)
def test_text_is_sent_as_it_is(sent, tmp_path, text):
    (tmp_path / "data").mkdir()
    assert sent("identity_bytes", text).tolist() == [text.encode()]


@pytest.mark.parametrize(
    ("dims", "text", "expected"),
    [
        ([1], "5", [[5]]),
        ([-1], "[1, 2, 3]", [[1, 2, 3]]),
        ([3], "[1, 2, 3]", [[1, 2, 3]]),
        ([1], "[1, 2, 3]", [[1], [2], [3]]),
        ([2], "[[1, 2], [3, 4]]", [[1, 2], [3, 4]]),
        ([-1, 2], "[[1, 2], [3, 4]]", [[[1, 2], [3, 4]]]),
    ],
)
def test_missing_dimensions_of_1_are_added(sent, triton, dims, text, expected):
    name = "_".join(["batches_of", *map(str, dims)])
    model = triton.add_model(name, identity_config("INT32", dims, max_batch_size=8))
    assert sent(model, text).tolist() == expected


@pytest.mark.parametrize(
    ("content", "shape"), [("[1, 2, 3]", "[3]"), ("[[[1]]]", "[1, 1, 1]"), (np.ones(1), "[1]")]
)
def test_a_shape_that_does_not_fit_is_quoted_as_given(infer, triton, content, shape):
    model = triton.add_model("ends_in_pairs", identity_config("INT32", [-1, 1, -1, 2]))
    result = infer(model, {"INPUT0": content})
    assert result.returncode == 1
    assert f"got shape {shape}" in result.stderr


@pytest.mark.parametrize("name", ["5", "[5]"])
def test_a_file_that_exists_is_never_a_value(sent, tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        np.save(file, [6])
    assert sent("identity_int32", name).tolist() == [6]


@pytest.mark.parametrize(
    "name", ["promts.npy", "my prompts.NPZ", "prompts", "prompts.npi", "./promts", "notes.txt"]
)
def test_a_files_name_is_sent_as_text_only_in_a_list(infer, sent, tmp_path, name):
    np.save(tmp_path / "prompts.npy", ["a"])
    (tmp_path / "notes.txt").write_text("Not an array")
    result = infer("identity_bytes", {"INPUT0": name})
    assert (result.returncode, result.stdout) == (1, "")
    assert name in result.stderr
    assert "To send it as text, put it in a list" in result.stderr
    assert sent("identity_bytes", f'["{name}"]').tolist() == [name.encode()]


@pytest.mark.parametrize(
    ("datatype", "text", "cause"),
    [
        ("int32", "1.5", "INT32, which cannot hold '1.5'"),
        ("uint8", "[1, 256]", "UINT8, which cannot hold '256'"),
        ("bool", "2", "BOOL, which cannot hold '2'"),
        ("fp16", "65520", "FP16, which cannot hold '65520'"),
        ("fp64", "[1e999]", "FP64, which cannot hold '1e999'"),
        ("int32", "[1, two]", "cannot hold 'two'"),
        ("int32", "1,2", "No such file or directory. A value is written like"),
        ("int32", "[1,", "not a list. Write one like '[1, 2, 3]'"),
        ("int32", "[1] 2", "not a list"),
        ("int32", "[" * 100 + "]" * 100, "not a list"),
        ("int32", "[[1, 2], [3]]", "lists differ in length or depth"),
        ("int32", "[[1], 2]", "lists differ in length or depth"),
        ("int32", "[1, [2]]", "lists differ in length or depth"),
        ("bytes", "[a,b]", """Write one like '["a", "b"]'"""),
        ("bytes", "[INST] Hello", "Text that starts with [ goes in a list"),
        ("bytes", "[1]", "put '1' in double quotes"),
    ],
)
def test_a_bad_value_names_the_cause(infer, datatype, text, cause):
    result = infer(f"identity_{datatype}", {"INPUT0": text})
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith(f"tensorlease: INPUT0={text}: ")
    assert cause in result.stderr
