"""Converts a caller's values to arrays of the model's type, and refuses lossy conversions."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tensorlease._datatypes import STRINGS, Array, DType, is_bfloat16
from tensorlease._errors import Error, mismatch

_NUMBER_KINDS = "biuf"


def as_strings(value: Any) -> Array:
    # Left to itself NumPy would pick a fixed-width type, which drops trailing NULs.
    if isinstance(value, bytearray | memoryview):
        value = bytes(value)
    return np.asarray(value, STRINGS)


def as_numbers(name: str, value: Any, dtype: DType) -> Array:
    """Returns an array that can be assigned to one of `dtype` with no change to any value.

    Python's own floats have no declared width, so they alone are rounded to a narrower float.
    """
    array = _as_array(name, value, dtype)
    if array.dtype == dtype:
        return array
    if is_bfloat16(array.dtype):
        if is_bfloat16(dtype):
            return array.view(dtype)
        array = _from_bfloat16(array)
    if array.dtype.kind not in _NUMBER_KINDS:
        raise mismatch(name, f"takes {_describe(dtype)}, but got {array.dtype}")
    if _always_fits(array.dtype, dtype):
        return array

    with np.errstate(all="ignore"):
        cast = _to_bfloat16(array).view(dtype) if is_bfloat16(dtype) else array.astype(dtype)
        after = _from_bfloat16(cast) if is_bfloat16(dtype) else cast
        if array.dtype.kind == after.dtype.kind == "f" and _is_literal(value):
            kept = np.isfinite(after) == np.isfinite(array)
        else:
            kept = _equal(array, after)
    if not kept.all():
        raise _lossy(name, dtype, array.dtype, array[~kept].flat[0])
    return cast


def _as_array(name: str, value: Any, dtype: DType) -> Array:
    try:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            value = value.detach()
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        found = type(value).__name__
        raise mismatch(name, f"takes an array, which this {found} is not: {error}") from None
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise mismatch(name, "got an array with masked elements. Fill them first.")
    if dtype.kind in "iu" and array.dtype.kind in "fO" and _is_literal(value):
        return _exact_integers(name, np.asarray(value, object), dtype)
    return array


def _exact_integers(name: str, numbers: Array, dtype: DType) -> Array:
    """NumPy reads a list such as [2**64 - 1, 1] as floats, which changes it."""
    limits = np.iinfo(dtype)
    for number in numbers.flat:
        fits = isinstance(number, int | float | np.number) and limits.min <= number <= limits.max
        if not fits or number != int(number):
            raise _lossy(name, dtype, type(number).__name__, number)
    return numbers.astype(dtype)


def _is_literal(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return type(value) in (float, int, bool)


def _always_fits(source: DType, target: DType) -> bool:
    if target.kind not in _NUMBER_KINDS:
        return False
    if source.kind in "iu" and target.kind == "f":
        return source.itemsize < target.itemsize  # NumPy calls int64 to float64 safe.
    return bool(np.can_cast(source, target, "safe"))


def _equal(before: Array, after: Array) -> Array:
    common = np.promote_types(before.dtype, after.dtype)
    if not (_always_fits(before.dtype, common) and _always_fits(after.dtype, common)):
        common = np.dtype(np.longdouble)
    before, after = before.astype(common, copy=False), after.astype(common, copy=False)
    return np.asarray((before == after) | (np.isnan(before) & np.isnan(after)))


def _to_bfloat16(array: Array) -> Array:
    """The upper half of each float32, rounded to the nearest even."""
    floats = array.astype(np.float32)
    bits = floats.view(np.uint32).astype(np.int64)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(floats), 0x7FC0, rounded).astype("<u2")


def _from_bfloat16(array: Array) -> Array:
    bits = array.view("<u2").astype(np.uint32)
    bits <<= np.uint32(16)
    return bits.view(np.float32)


def _describe(dtype: DType) -> str:
    return "bfloat16" if is_bfloat16(dtype) else str(dtype)


def _lossy(name: str, dtype: DType, found: object, example: object) -> Error:
    return mismatch(
        name,
        f"takes {_describe(dtype)}, but got {found} with a value that would change: {example}. "
        "If that is intended, convert it yourself, as with astype().",
    )
