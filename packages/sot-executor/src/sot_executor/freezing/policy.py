"""How each parameter is stored."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from paddle import nn

from sot_executor.backends.choices import native_backend
from sot_executor.weights.stored import Plain, Stored

PRECISIONS = ("float32", "bfloat16", "int8", "int4")

_LEAST_DEPTH, _LEAST_COLUMNS = 48, 16  # packing pads a smaller matrix by more than it saves


class Role(NamedTuple):
    """What a layer is expected to do with a parameter. Any other use gives the same answers, only more slowly."""

    order: tuple[int, ...]  # of its axes: those that a product sums over, and then the one that it does not
    is_table: bool = False  # whose rows are looked up


PRODUCT, TRANSPOSED, TABLE = Role((0, 1)), Role((1, 0)), Role((1, 0), is_table=True)


def role_of(layer: nn.Layer, name: str, rank: int) -> Role | None:
    if rank != 2 or "weight" not in name:
        return None
    if isinstance(layer, nn.Embedding):
        return TABLE
    return TRANSPOSED if name.startswith(("weight_ih", "weight_hh")) else PRODUCT


def store(name: str, values: NDArray[Any], role: Role | None, precision: str) -> tuple[Stored, str]:
    """A copy of `values`, and why it has more bits than `precision`, if it has."""
    if reason := _why_plain(values, role, precision):
        if values.dtype.kind in "fc" and not np.isfinite(values).all():
            raise ValueError("the weights are not all finite")
        return Plain.of(name, values), "" if precision == "float32" else reason
    from sot_executor.weights.packed import Packed

    assert role is not None
    return Packed.of(name, values, role.order, precision), ""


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
