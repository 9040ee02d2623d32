"""What `model.infer` takes and returns. These run on NumPy 1.26 too."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import tensorlease
from python_client.helpers import MIB, held, ints, refused, run_python
from support.repository import identity_config

DTYPES = {
    "bool": np.bool_,
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": ml_dtypes.bfloat16,
}
STRINGS = [b"", b"ends in NUL\0", "žluťoučký 日本語".encode(), b"\xff\xfe", b"x" * MIB]


def echo(identity, value):
    return identity.infer({"INPUT0": value})["OUTPUT0"]


@pytest.fixture
def grid(model, triton):
    """An FP32 identity of two dimensions."""
    return model(triton.add_model("python_grid", identity_config("FP32", [-1, -1])))


def test_every_type_survives_inline_pooled_and_leased(model):
    for name, dtype in DTYPES.items():
        identity = model(f"identity_{name}")
        for size in (0, 5, 50_000):
            bits = np.random.default_rng(size).integers(0, 2 if name == "bool" else 256, size * 8)
            sent = bits.astype(np.uint8).view(dtype)[:size]
            with identity.lease(shapes={"INPUT0": [size], "OUTPUT0": [size]}) as io:
                io["INPUT0"][:] = sent
                for got in (echo(identity, sent), io.infer()["OUTPUT0"]):
                    assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
                    assert got.tobytes() == sent.tobytes()


def test_strings_survive_whole(model):
    identity = model("identity_bytes")
    for strings in (STRINGS, STRINGS[:4], []):
        assert echo(identity, strings).tolist() == strings
    assert echo(identity, ["é\0", ""]).tolist() == ["é\0".encode(), b""]
    assert echo(identity, np.array(["wide", "é"])).tolist() == [b"wide", "é".encode()]
    assert echo(identity, "alone").tolist() == [b"alone"]


def test_strings_are_never_made_of_other_things(model):
    with refused("TENSOR_MISMATCH", "INPUT0", "BYTES", "int"):
        echo(model("identity_bytes"), ["one", 2])
    with refused("TENSOR_MISMATCH", "INPUT0", "Unicode"):
        echo(model("identity_bytes"), ["\ud800"])
    with refused("TENSOR_MISMATCH", "INPUT0", "int32"):
        echo(model("identity_int32"), ["1"])


@pytest.mark.parametrize("rows", [4, 300])
def test_any_memory_order_gives_the_same_values(grid, rows):
    plain = np.arange(rows * 6, dtype=np.float32).reshape(rows, 6)
    forms = {
        "strided": np.repeat(plain, 2, axis=1)[:, ::2],
        "reversed": plain[::-1].copy()[::-1],
        "Fortran": np.asfortranarray(plain),
        "read-only": np.frombuffer(plain.tobytes(), np.float32).reshape(plain.shape),
        "unaligned": np.frombuffer(b"\0" + plain.tobytes(), "f4", offset=1).reshape(plain.shape),
        "big-endian": plain.astype(">f4"),
        "narrower": plain.astype(np.int16),
        "wider, but exact": plain.astype(np.float64),
        "list": plain.tolist(),
        "list of arrays": list(plain),
        "memoryview": memoryview(plain),
    }
    for form, value in forms.items():
        np.testing.assert_array_equal(echo(grid, value), plain, err_msg=form)


def test_a_cast_that_would_change_a_value_is_refused(model):
    lossy = [
        ("fp32", np.array([0.1]), "float64"),
        ("fp32", np.array([2**24 + 1], np.int32), "16777217"),
        ("fp32", [2**24 + 1], "16777217"),
        ("fp32", [1e300], "1e+300"),
        ("fp32", [np.float64(0.1)], "0.1"),
        ("fp32", np.array([1j]), "complex"),
        ("fp32", np.ma.array([1, 2], np.float32, mask=[0, 1]), "masked"),
        ("fp64", np.array([2**53 + 1]), "9007199254740993"),
        ("fp16", np.array([70000], np.float32), "70000"),
        ("bf16", np.array([1.001], np.float32), "bfloat16"),
        ("bf16", np.array([257], np.uint16), "257"),
        ("int32", np.array([2**31]), "2147483648"),
        ("int32", [1.5], "1.5"),
        ("int32", [float("nan")], "nan"),
        ("int32", np.array([np.nan]), "nan"),
        ("int32", [None], "object"),
        ("int32", [[1], [2, 3]], "list"),
        ("int64", np.array([2**63], np.uint64), "9223372036854775808"),
        ("int64", [2**70], str(2**70)),
        ("uint64", np.array([-1]), "-1"),
        ("uint8", [256], "256"),
        ("bool", [2], "2"),
    ]
    for name, value, evidence in lossy:
        with refused("TENSOR_MISMATCH", "INPUT0", evidence) as caught:
            echo(model(f"identity_{name}"), value)
        assert caught.value.tensor == "INPUT0"
        assert isinstance(caught.value, ValueError)


def test_a_cast_that_keeps_every_value_is_made(model):
    exact = [
        ("int32", np.arange(-3, 3)),
        ("int32", [1.0, 2.0]),
        ("int32", []),
        ("uint64", [2**64 - 1, 1]),
        ("int64", [2**62 + 1, 2.0]),
        ("bool", [0, 1]),
        ("fp16", np.array([0.5, np.inf])),
        ("bf16", np.array([1.5, -256], np.float32)),
        ("fp32", np.array([1.5], ml_dtypes.bfloat16)),
    ]
    for name, value in exact:
        assert echo(model(f"identity_{name}"), value).tolist() == list(value)
    assert np.isnan(echo(model("identity_fp32"), np.array([np.nan]))).all()


def test_python_floats_are_rounded_to_the_nearest(model):
    for name in ("fp16", "fp32", "bf16"):
        expected = np.array([0.1, -1e-3], DTYPES[name])
        assert echo(model(f"identity_{name}"), [0.1, -1e-3]).tobytes() == expected.tobytes()


def test_bf16_without_ml_dtypes_is_bits_that_are_not_numbers(daemon, triton):
    triton.load("identity_bf16")
    script = """if True:
        import sys; sys.modules["ml_dtypes"] = None
        import tensorlease
        model = tensorlease.connect().model("identity_bf16")
        once = model.infer({"INPUT0": [1.0, -2.0]})["OUTPUT0"]
        twice = model.infer({"INPUT0": once})["OUTPUT0"]
        print(twice.dtype.names, twice.view("u2").tolist())
    """
    assert run_python(daemon, "-c", script) == [f"('bfloat16',) {[0x3F80, 0xC000]}"]


def test_a_scalar_fills_dimensions_of_one(model):
    scalar = model("scalar")
    for value in (2.5, np.float32(2.5), np.array(2.5), [[2.5]]):
        assert echo(scalar, value).tolist() == [[2.5]]


@pytest.mark.parametrize("size", [16, 100_000, MIB])
def test_results_are_the_callers_for_good(client, model, size):
    identity = model("identity_int32")
    bound = {"OUTPUT0": [size]}
    kept = [identity.infer({"INPUT0": ints(size, n)}, shapes=bound)["OUTPUT0"] for n in range(8)]
    kept += [echo(identity, ints(size, n))[:] for n in range(8, 16)]
    assert len(held(client)) <= 4, "keeping results must not use up /dev/shm"
    client.close()
    for start, array in enumerate(kept):
        array += 1
        np.testing.assert_array_equal(array, ints(size, start + 1))


def test_results_and_errors_can_be_pickled(model):
    result = pickle.loads(pickle.dumps(model("echo").infer({"INPUT0": [7]}, id="mine")))
    assert (result["OUTPUT0"].tolist(), result.id) == ([7], "mine")
    with refused("TENSOR_MISMATCH") as caught:
        model("echo").infer({"INPUT0": [[7]]})
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, tensorlease.InvalidRequestError)
    assert (str(error), vars(error)) == (str(caught.value), vars(caught.value))
