"""Files that NumPy writes go through a model that returns its input, and NumPy reads the result."""

import gzip
import io
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.repository import identity_config

NUMPY_TYPES = {
    "BOOL": "?",
    "UINT8": "u1",
    "UINT16": "u2",
    "UINT32": "u4",
    "UINT64": "u8",
    "INT8": "i1",
    "INT16": "i2",
    "INT32": "i4",
    "INT64": "i8",
    "FP16": "f2",
    "FP32": "f4",
    "FP64": "f8",
}
EVERY_16_BITS = np.arange(1 << 16, dtype="u2")


def written(write, *arguments, **options):
    file = io.BytesIO()
    write(file, *arguments, **options)
    return file.getvalue()


def extremes(dtype):
    if dtype == "?":
        return np.array([True, False])
    if dtype.startswith("f"):
        info = np.finfo(dtype)
        return np.array([info.min, info.max, info.smallest_subnormal, -0.0, np.inf, np.nan], dtype)
    return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 1], dtype)


@pytest.fixture
def through(outputs, triton):
    def through(datatype, content, rank=1, **options):
        model = f"identity_{datatype.lower()}"
        if rank != 1:
            model = triton.add_model(f"{model}_{rank}d", identity_config(datatype, [-1] * rank))
        return outputs(model, {"INPUT0": content}, **options)["OUTPUT0"]

    return through


@pytest.mark.parametrize(("datatype", "dtype"), NUMPY_TYPES.items())
def test_every_number_type_survives_in_both_byte_orders(through, datatype, dtype):
    array = extremes(dtype)
    for order in "<>":
        result = through(datatype, array.astype(order + dtype))
        assert (result.dtype, result.tobytes()) == (array.dtype, array.tobytes())


def test_every_version_of_the_format_is_read(through):
    array = np.arange(5, dtype="i4")
    for version in (1, 2, 3):
        file = written(np.lib.format.write_array, array, version=(version, 0))
        assert_array_equal(through("INT32", file), array, strict=True)


@pytest.mark.parametrize("dtype", ["<i4", ">i8", ">U2", "S2"])
def test_fortran_order_is_undone(through, dtype):
    array = np.asfortranarray(np.arange(24).reshape(2, 3, 1, 4).astype(dtype))
    assert b"'fortran_order': True" in written(np.save, array)
    datatype, expected = ("INT32", "i4") if "i" in dtype else ("BYTES", "S2")
    assert_array_equal(through(datatype, array, rank=4), array.astype(expected), strict=True)


def test_empty_arrays_keep_their_shape(through):
    assert through("FP32", np.zeros((3, 0), "f4"), rank=2).shape == (3, 0)
    assert through("INT32", np.array([])).shape == (0,)
    assert through("BYTES", np.array([])).shape == (0,)


def test_a_0d_array_serves_for_a_shape_of_one_element(outputs, through, infer):
    assert outputs("scalar", {"INPUT0": np.float32(2.5)})["OUTPUT0"].tolist() == [[2.5]]
    assert through("BYTES", np.array("é")).tolist() == ["é".encode()]
    result = infer("classifier", {"INPUT0": np.float32(2.5)})
    assert result.returncode == 1
    assert "[]" in result.stderr
    assert "[4]" in result.stderr


def test_strings_survive_whole(through):
    texts = ["", "a\0b", " padded ", "é模型😀", "x" * (1 << 20)]
    encoded = [text.encode() for text in texts]
    assert through("BYTES", np.array(texts)).tolist() == encoded
    assert through("BYTES", np.array([*encoded, b"\xff"])).tolist() == [*encoded, b"\xff"]
    assert through("BYTES", np.ndarray(2, "S0")).tolist() == [b"", b""]


def test_an_output_string_that_ends_in_nul_is_saved_whole(outputs, infer, triton, tmp_path):
    (tmp_path / "model/1").mkdir(parents=True)
    config = identity_config("BYTES", [-1, -1], python=True).replace("identity.py", "model.py")
    (tmp_path / "model/config.pbtxt").write_text(config)
    (tmp_path / "model/1/model.py").write_text(
        "import triton_python_backend_utils as pb\n"
        "class TritonPythonModel:\n"
        "    def execute(self, requests):\n"
        "        texts = pb.get_input_tensor_by_name(requests[0], 'INPUT0').as_numpy()\n"
        "        texts[0, 0] += bytes(2)\n"
        "        return [pb.InferenceResponse([pb.Tensor('OUTPUT0', texts)])]\n"
    )
    model = triton.add_model("appends_nul", tmp_path / "model")
    inputs = {"INPUT0": np.array([["a"], ["é"]])}
    saved = outputs(model, inputs, allow_pickle=True)["OUTPUT0"]
    assert saved.tolist() == [[b"a\0\0"], ["é".encode()]]
    assert "allow_pickle=True" in infer(model, inputs, "--save", "again").stdout


def test_every_fp16_value_converts_both_ways(through):
    halves = EVERY_16_BITS.view("f2")
    with np.errstate(invalid="ignore"):
        singles = halves.astype("f4")
    assert_array_equal(through("FP32", halves), singles, strict=True)
    assert_array_equal(through("FP16", singles), halves, strict=True)


def test_every_bf16_value_goes_in_as_bits_or_as_float32(through):
    singles = (EVERY_16_BITS.astype("u4") << 16).view("f4")
    assert through("BF16", EVERY_16_BITS.view("V2")).tobytes() == singles.tobytes()
    assert_array_equal(through("BF16", singles), singles, strict=True)


def test_another_type_is_converted_where_no_value_changes(through):
    for datatype, array in [
        ("INT32", np.array([-(2**31), 7])),
        ("FP32", np.array([0.5, -np.inf, np.nan])),
        ("UINT8", np.array([0.0, 255.0])),
        ("BOOL", np.array([0, 1])),
        ("FP64", np.array([0, 2], "u1").view("?")),
    ]:
        expected = array.astype(NUMPY_TYPES[datatype])
        assert_array_equal(through(datatype, array), expected, strict=True)


def test_a_pipe_is_read(through, tmp_path):
    array = np.arange(100_000, dtype="i4")
    np.save(tmp_path / "piped.npy", array)
    for path in ("-", "/dev/stdin"):
        with subprocess.Popen(["cat", tmp_path / "piped.npy"], stdout=subprocess.PIPE) as cat:
            assert_array_equal(through("INT32", path, stdin=cat.stdout), array)


WHOLE = written(np.save, np.arange(4, dtype="f4"))
REFUSED = {
    "rounding": ("fp32", np.array([0.5, 0.1]), "FP32, which cannot hold 0.1 (element [1])"),
    "overflow": ("int32", np.array([2**31]), "INT32, which cannot hold 2147483648"),
    "strings for numbers": ("int32", np.array(["1"]), "holds strings, but the model takes INT32"),
    "numbers for strings": ("bytes", np.array([1]), "holds int64, but the model takes BYTES"),
    "bits or values": ("bf16", np.array([0x3F80], "u2"), "values or bit patterns"),
    "raw bytes": ("fp16", np.zeros(1, "V2"), "raw bytes"),
    "objects": ("bytes", np.array(["a", b"b"], object), "pickled Python objects"),
    "lone surrogate": ("bytes", np.array(["a", "\udc80"]), "element [1] is not valid Unicode"),
    "structured": ("fp32", np.zeros(2, [("x", "f4"), ("é", "i2", 3)]), "structured array"),
    "complex": ("fp32", np.zeros(2, "c8"), "complex numbers"),
    "dates": ("int64", np.zeros(2, "M8[s]"), "dates or times"),
    "long double": ("fp64", np.zeros(2, np.longdouble), "floats of a width"),
    "npz": ("fp32", written(np.savez, a=np.zeros(2)), "zip archive, such as .npz"),
    "gzip": ("fp32", gzip.compress(WHOLE), "gzip"),
    "text": ("fp32", written(np.savetxt, np.zeros(2)), "not a .npy file: it starts with '0.000"),
    "endless": ("fp32", "/dev/zero", "not a .npy file"),
    "empty": ("fp32", b"", "it is empty"),
    "cut in the header": ("fp32", WHOLE[:40], "truncated"),
    "cut in the data": ("fp32", WHOLE[:-1], "needs 16 bytes, and 15 are there"),
    "two arrays": ("fp32", WHOLE + WHOLE, "only one array"),
    "absent": ("fp32", "absent.npy", "No such file or directory"),
    "folder": ("fp32", ".", "Is a directory"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_file_that_cannot_be_used_names_the_cause(infer, case):
    datatype, content, cause = REFUSED[case]
    result = infer(f"identity_{datatype}", {"INPUT0": content})
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("tensorlease: INPUT0=")
    assert cause in result.stderr
