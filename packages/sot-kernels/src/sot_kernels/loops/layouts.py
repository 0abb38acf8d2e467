"""Views as arithmetic on strides."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from sot_kernels.ir.primitives import VIEWS
from sot_kernels.ir.sizes import Shape, Size, dense_strides, inner_product, memoized, volume
from sot_kernels.ir.values import Value


class Layout(NamedTuple):
    """Where a value's elements are, inside the dense memory of `root`."""

    root: Value
    offset: Size
    strides: Shape


def layout_of(value: Value, stored: Container[Value]) -> Layout | None:
    """None, unless the value is in memory or is a view of memory that strides can describe."""
    if value in stored:
        return Layout(value, 0, dense_strides(value.shape))
    if value.op not in VIEWS or (inner := layout_of(value.operands[0], stored)) is None:
        return None
    viewed = view_strides(value, inner.strides)
    return None if viewed is None else Layout(inner.root, inner.offset + viewed[0], viewed[1])


def view_strides(view: Value, strides: Shape) -> tuple[Size, Shape] | None:
    """The offset and strides of a view whose operand has these strides."""
    return _view_strides(view.op, view.attrs[0], view.operands[0].shape, view.shape, strides)


@memoized
def _view_strides(op: str, attr: Any, source: Shape, shape: Shape, strides: Shape) -> tuple[Size, Shape] | None:
    if op == "transpose":
        return 0, tuple(strides[axis] for axis in attr)
    if op == "broadcast":
        return 0, tuple(0 if size == 1 else stride for size, stride in zip(source, strides, strict=True))
    if op == "slice":
        offset = inner_product((span.start for span in attr), strides)
        return offset, tuple(span.step * stride for span, stride in zip(attr, strides, strict=True))
    if op == "strided":
        return 0, tuple(stride * strides[0] for _, stride in attr)
    if op == "windows":
        slid = list(zip(attr, strides[-len(attr) :], strict=True))
        steps = [slide.stride * step for slide, step in slid] + [slide.dilation * step for slide, step in slid]
        return sum((0 - slide.before) * step for slide, step in slid), (*strides[: -len(attr)], *steps)
    reshaped = reshaped_strides(source, strides, shape)
    return None if reshaped is None else (0, reshaped)


def axis_maps(view: Value) -> list[tuple[Size, Shape]] | None:
    """Each index of a view's operand, as an offset and multiples of the view's own. None if it needs division."""
    return _axis_maps(view.op, view.attrs[0], view.operands[0].shape, view.shape)


@memoized
def _axis_maps(op: str, attr: Any, source: Shape, shape: Shape) -> list[tuple[Size, Shape]] | None:
    axes = range(len(source))
    maps = [_view_strides(op, attr, source, shape, tuple(int(i == axis) for i in axes)) for axis in axes]
    found = [entry for entry in maps if entry is not None]
    return found if len(found) == len(source) else None


def flat_stride(shape: Shape, strides: Shape) -> Size | None:
    """The one stride with which these axes can be walked as a single axis, if there is one."""
    flat = reshaped_strides(shape, strides, (volume(shape),))
    return None if flat is None else flat[0]


def even_runs(shape: Shape, strides: Shape) -> list[tuple[Size, Size]]:
    """The length and stride of each run of axes that step evenly through memory."""
    runs: list[tuple[Size, Size]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size != 1:
            continues = runs and runs[-1][1] == size * stride
            runs.append((size * runs.pop()[0] if continues else size, stride))
    return runs


def reshaped_strides(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    runs = even_runs(old, strides)  # each can be cut up anew, but no new axis can span two
    result: list[Size] = []
    for count, (size, stride) in enumerate(runs, 1):
        rest = new[len(result) :]
        # The last run takes what is left, which has the same volume however that is spelt.
        ends = [len(rest)] if count == len(runs) else [n for n in range(len(rest)) if volume(rest[:n]) == size]
        if not ends:
            return None
        result += [stride * step for step in dense_strides(rest[: ends[0]])]
    return (*result, *[0] * (len(new) - len(result)))
