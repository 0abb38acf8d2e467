"""How each parameter is stored."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sot_executor.backends.choices import native_backend
from sot_executor.freezing.roles import Role
from sot_executor.weights.stored import Plain, Stored

PRECISIONS = ("float32", "bfloat16", "int8", "int4")

_LEAST_DEPTH, _LEAST_COLUMNS = 48, 16  # packing pads a smaller matrix by more than it saves


def store(name: str, values: NDArray[Any], role: Role | None, precision: str) -> Stored:
    """A copy of `values`, with the bits of `precision` if that pays."""
    if reason := _why_plain(values, role, precision):
        if values.dtype.kind in "fc" and not np.isfinite(values).all():
            raise ValueError("the weights are not all finite")
        return Plain(name, values, "" if precision == "float32" else reason)
    from sot_executor.weights.packed import Packed

    assert role is not None
    return Packed.of(name, values, role.order, precision, "")


def _why_plain(values: NDArray[Any], role: Role | None, precision: str) -> str:
    if values.dtype != np.float32:
        return "only float32 weights are rounded"
    if role is None:
        return "it is not the matrix of a product"
    if role.is_table and precision == "float32":
        return "rows are read fastest as they are"
    *depth, columns = (values.shape[axis] for axis in role.order)
    if math.prod(depth) < _LEAST_DEPTH or columns < _LEAST_COLUMNS:
        return "it is too small to gain"
    return "" if native_backend() else "sot-kernels is not installed"
