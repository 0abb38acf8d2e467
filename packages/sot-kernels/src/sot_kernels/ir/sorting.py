"""Sorting, and selecting the least or the greatest elements."""

from __future__ import annotations

import numpy as np

from sot_kernels.ir.orders import Method
from sot_kernels.ir.sizes import Size
from sot_kernels.ir.values import Value, bitcast, cast, equal, make, transpose, where


def argsort(x: Value, axis: int, descending: bool = False, count: Size | None = None, method: Method = "sort") -> Value:
    """The positions of the first `count` elements in that order. NaN is the greatest, and -0.0 equals 0.0."""
    swap = [{axis: len(x.shape) - 1, len(x.shape) - 1: axis}.get(i, i) for i in range(len(x.shape))]
    keys = transpose(~_keys(x) if descending else _keys(x), swap)
    return transpose(make("order", [keys], x.shape[axis] if count is None else count, method), swap)


def _keys(x: Value) -> Value:
    """Signed integers that compare as the elements do."""
    dtype = "int64" if x.dtype.endswith("64") else "int32"
    if not x.is_float:
        return cast(x, dtype)
    bits, greatest = bitcast(x + 0, dtype), int(np.iinfo(dtype).max)
    return where(equal(x, x), where(bits < 0, bits ^ greatest, bits), greatest)
