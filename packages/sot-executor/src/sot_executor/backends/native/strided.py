"""Arguments that are not dense, read where they lie."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sot_executor.graph.ir import Layout
from sot_kernels import Program, Size, Value, dim, param
from sot_kernels.ir.program import rebuild, with_operands
from sot_kernels.ir.values import make


def with_strided_params(program: Program, layouts: Mapping[Value, Layout]) -> Program:
    """Each of these parameters only gives its shape. A flat one follows it, and the program reads a view of that."""
    if not layouts:
        return program
    params: list[Value] = []
    views: dict[Value, Value] = {}
    for position, x in enumerate(program.params):
        params.append(x)
        if x in layouts:
            axes = tuple(zip(x.shape, _strides(x, layouts[x], position), strict=True))
            params.append(param(x.dtype, [1 + sum((length - 1) * stride for length, stride in axes)]))
            views[x] = make("strided", params[-1:], axes)

    def viewed(values: Sequence[Value]) -> list[Value]:
        return [views.get(x, x) for x in values]

    program = rebuild(program, lambda value, operands: with_operands(value, viewed(operands)))
    updates = dict(zip(program.updates, viewed([*program.updates.values()]), strict=True))
    return replace(program, params=params, outputs=viewed(program.outputs), updates=updates)


def _strides(x: Value, layout: Layout, position: int) -> list[Size]:
    """The names of the free ones sort after all other sizes, and in the order in which a call finds them."""
    strides: dict[int, Size] = {}
    stride: Size = 1
    for place, (axis, is_free) in enumerate(layout):
        strides[axis] = dim(f"~stride{position:06}.{place}") if is_free else stride
        stride = strides[axis] * x.shape[axis]
    return [strides[axis] for axis in range(len(x.shape))]
