"""Derivatives of reading and adding by index. Each is the adjoint of the other."""

from __future__ import annotations

from typing import Literal

from sot_executor.backends.native.rules import layers
from sot_executor.backends.native.rules.context import Context
from sot_executor.backends.native.rules.registry import Gradients, as_spelt, derives, pulled_back
from sot_kernels import Value

as_spelt("Tensor._getitem_dygraph Tensor.__getitem__", keeps="index")
as_spelt("gather index_select gather_nd take_along_axis index_sample index_add scatter_nd_add", keeps="index")
as_spelt("nearest_interp linear_interp bilinear_interp trilinear_interp")


@derives("embedding", keeps="x")
def embedding(
    context: Context, g: Value, out: Value, x: Value, weight: Value, padding_idx: int, sparse: Literal[False], /
) -> Gradients:
    return {weight: pulled_back(layers.embedding(context, x, weight, padding_idx, sparse), g, weight)}
