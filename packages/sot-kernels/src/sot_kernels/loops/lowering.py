"""From values to loops: each stored value becomes the loops that fill its buffer."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from sot_kernels.ir.orders import MARGIN
from sot_kernels.ir.primitives import VIEWS, Slide, Span, Window
from sot_kernels.ir.program import Program
from sot_kernels.ir.sizes import Shape, Size, dense_strides, inner_product, may_exceed, memoized, volume
from sot_kernels.ir.values import Value, whole, window
from sot_kernels.loops.buffers import BufferAssignment, assign_buffers, unshaped
from sot_kernels.loops.fusion import fuse
from sot_kernels.loops.layouts import Layout, axis_maps, even_runs, flat_stride, layout_of
from sot_kernels.loops.recurrences import lower_turns
from sot_kernels.loops.steps import (
    Access,
    Body,
    Buffer,
    Check,
    Depth,
    Folded,
    Instr,
    Loop,
    Lowered,
    Patches,
    Sort,
    Store,
    copy_loop,
)
from sot_kernels.transforms.simplify import simplify

# An index along one axis of a value: a multiple of each loop variable, then a constant.
_Index: TypeAlias = Shape
_Buffers: TypeAlias = dict[Value, Buffer]

_NARROW_ROW = 40  # up to here, filling whole rows beats filling their ends


def fused_loops(program: Program) -> list[Lowered]:
    """The passes that do not depend on the target."""
    return fuse(_lower(assign_buffers(simplify(program))))


def _lower(assignment: BufferAssignment) -> list[Lowered]:
    program, buffers = assignment.program, assignment.buffers
    checks = {unshaped(check) for check in program.checks}
    steps: list[Lowered] = [Check(buffers[value]) for value in program.params if value in checks]
    for value in program.body:
        if value in buffers:
            for loop in _RULES.get(value.op, _lower_map)(buffers, value):
                steps += _staged(without_unit_axes(loop)) if isinstance(loop, Loop) else [loop]
            if value in checks:
                steps.append(Check(buffers[value]))
    for target, value in assignment.late_updates.items():
        length = buffers[target].length
        steps.append(copy_loop((length,), Access(buffers[value], 0, (1,)), Access(buffers[target], 0, (1,))))
    return steps


class _Expression:
    """Builds the body of one loop, by following indices down through the values that are not in memory."""

    def __init__(self, buffers: _Buffers, rank: int) -> None:
        self.buffers = buffers
        self.body = Body()
        self.point = _loop_variables(rank)
        self._zero: _Index = (0,) * (rank + 1)
        self._known: dict[tuple[Value, tuple[_Index, ...]], int] = {}

    def read(self, value: Value, at: tuple[_Index, ...]) -> int:
        if (value, at) not in self._known:
            layout = layout_of(value, self.buffers)
            self._known[value, at] = self.compute(value, at) if layout is None else self._load(layout, at)
        return self._known[value, at]

    def compute(self, value: Value, at: tuple[_Index, ...]) -> int:
        if value.op == "const":
            return self.body.add(Instr("const", value.dtype, attr=value.attrs[-1]))
        if value.op == "iota":
            return self._number(self._combine(value.attrs[0], (1,), at))
        if value.op == "take":
            return self._take(value, at)
        if value.op in VIEWS:
            maps = axis_maps(value)
            assert maps is not None, "buffer assignment puts the operand of any other reshape in memory"
            return self.read(value.operands[0], tuple(self._combine(offset, scales, at) for offset, scales in maps))
        args = tuple(self.read(operand, at) for operand in value.operands)
        return args[0] if value.op == "copy" else self.body.add(Instr(value.op, value.dtype, args))

    def access(self, layout: Layout, at: Sequence[_Index]) -> Access:
        *strides, offset = self._combine(layout.offset, layout.strides, at)
        return Access(self.buffers[layout.root], offset, tuple(strides))

    def _load(self, layout: Layout, at: Sequence[_Index], *displacement: int) -> int:
        return self.body.add(Instr("load", layout.root.dtype, displacement, (self.access(layout, at),)))

    def _number(self, index: _Index) -> int:
        return self.body.add(Instr("index", "int64", accesses=(Access(None, index[-1], index[:-1]),)))

    def _take(self, value: Value, at: tuple[_Index, ...]) -> int:
        (source, indices), (axis,) = value.operands, value.attrs
        layout = _addressed(self.buffers, source)
        return self._load(layout, *self.indexed(layout, source.shape[axis], indices, axis, at))

    def indexed(
        self, layout: Layout, length: Size, indices: Value, axis: int, at: tuple[_Index, ...]
    ) -> tuple[tuple[_Index, ...], int]:
        """The place with 0 along `axis`, and the displacement from there that the clamped index gives."""
        end = axis + len(indices.shape)
        position = self.read(indices, at[axis:end])
        for op, size in (("max", 0), ("min", length - 1), ("mul", layout.strides[axis])):
            position = self.body.add(Instr(op, "int64", (position, self._number((*self._zero[1:], size)))))
        return (*at[:axis], self._zero, *at[end:]), position

    def _combine(self, offset: Size, scales: Shape, at: Sequence[_Index]) -> _Index:
        return _combination((*self._zero[1:], offset), scales, tuple(at))


@memoized
def _loop_variables(rank: int) -> tuple[_Index, ...]:
    return tuple(tuple(int(i == axis) for i in range(rank + 1)) for axis in range(rank))


@memoized
def _combination(total: _Index, scales: Shape, at: tuple[_Index, ...]) -> _Index:
    for scale, index in zip(scales, at, strict=True):
        if scale != 0:
            total = tuple([old + scale * new for old, new in zip(total, index, strict=True)])
    return total


def _addressed(buffers: _Buffers, value: Value) -> Layout:
    layout = layout_of(value, buffers)
    assert layout is not None, "buffer assignment puts this operand in memory"
    return layout


def _target(buffers: _Buffers, value: Value, spans: Window | None = None) -> Access:
    strides, spans = dense_strides(value.shape), spans or whole(value.shape)
    offset = inner_product((span.start for span in spans), strides)
    return Access(
        buffers[value], offset, tuple(span.step * stride for span, stride in zip(spans, strides, strict=True))
    )


def _fill(
    buffers: _Buffers, target: Access, source: Value, combine: str | None = None, overwrites: bool = False
) -> Loop:
    expression = _Expression(buffers, len(source.shape))
    store = Store(target, expression.read(source, expression.point), combine, overwrites)
    return Loop(source.shape, expression.body.finish(), (store,))


def _lower_map(buffers: _Buffers, value: Value) -> Iterator[Loop]:
    expression = _Expression(buffers, len(value.shape))
    store = Store(_target(buffers, value), expression.compute(value, expression.point), overwrites=True)
    yield Loop(value.shape, expression.body.finish(), (store,))


def _lower_reduce(buffers: _Buffers, value: Value) -> Iterator[Loop]:
    combine, axes = value.attrs
    strides = tuple(0 if axis in axes else stride for axis, stride in enumerate(dense_strides(value.shape)))
    loop = _fill(buffers, Access(buffers[value], 0, strides), value.operands[0], combine, overwrites=True)
    yield replace(loop, reduced=frozenset(axes))


def _lower_cumsum(buffers: _Buffers, value: Value) -> Iterator[Loop]:
    loop = _fill(buffers, _target(buffers, value), value.operands[0], "add", overwrites=True)
    yield replace(loop, reduced=frozenset(value.attrs))


def _lower_concat(buffers: _Buffers, value: Value) -> Iterator[Loop]:
    (axis,) = value.attrs
    spans = list(whole(value.shape))
    start: Size = 0
    for piece in value.operands:
        spans[axis] = Span(start, piece.shape[axis])
        yield _fill(buffers, _target(buffers, value, tuple(spans)), piece)
        start += piece.shape[axis]


def _lower_update(buffers: _Buffers, value: Value) -> Iterator[Loop]:
    (base, part), (spans,) = value.operands, value.attrs
    if not _is_in_place(buffers, value):
        for side in _frame(spans, value.shape):
            yield _fill(buffers, _target(buffers, value, side), window(base, side))
    yield _fill(buffers, _target(buffers, value, spans), part, overwrites=True)


def _lower_scatter(buffers: _Buffers, value: Value) -> Iterator[Loop]:
    (base, indices, part), (axis,) = value.operands, value.attrs
    if not _is_in_place(buffers, value):
        yield _fill(buffers, _target(buffers, value), base)
    expression, layout = _Expression(buffers, len(part.shape)), _addressed(buffers, value)
    at, shift = expression.indexed(layout, value.shape[axis], indices, axis, expression.point)
    store = Store(
        expression.access(layout, at), expression.read(part, expression.point), shift=shift, adds=value.op == "scatter"
    )
    yield Loop(part.shape, expression.body.finish(), (store,))


def _is_in_place(buffers: _Buffers, value: Value) -> bool:
    layout = layout_of(value.operands[0], buffers)
    return layout is not None and buffers[layout.root] is buffers[value]


def _frame(hole: Window, shape: Shape) -> Iterator[Window]:
    """Windows that cover everything outside the hole, and the hole too unless it is a wide box of known size."""
    everything = whole(shape)
    is_narrow = hole[-1].length != shape[-1] and not may_exceed(shape[-1], _NARROW_ROW)
    for axis, ((start, length, step), size) in enumerate(zip(hole, shape, strict=True)):
        rest = size - start - length
        if step != 1 or not isinstance(start, int) or not isinstance(rest, int) or is_narrow:
            yield (*hole[:axis], *everything[axis:])
            return
        for side in (Span(0, start), Span(start + length, rest)):
            if side.length != 0:
                yield (*hole[:axis], side, *everything[axis + 1 :])


def _lower_matmul(buffers: _Buffers, value: Value) -> Iterator[Loop]:
    yield from _product(buffers, value, _addressed(buffers, value.operands[0]))


def _lower_contract(buffers: _Buffers, value: Value) -> Iterator[Loop]:
    left, shape, cut = _addressed(buffers, value.operands[0]), value.operands[0].shape, 1 + value.attrs[0]
    runs = [even_runs(shape[axes], left.strides[axes]) or [(1, 0)] for axes in (slice(1, cut), slice(cut, None))]
    rows, depth = (Folded(*zip(*some, strict=True)) for some in runs)
    if len(rows.shape) == len(depth.shape) == 1:
        yield from _product(buffers, value, left._replace(strides=(left.strides[0], *rows.strides, *depth.strides)))
    else:
        yield from _product(buffers, value, left._replace(strides=(left.strides[0], 0, 0)), (rows, depth))


def _product(
    buffers: _Buffers, value: Value, left: Layout, folds: tuple[Folded, Folded] | None = None
) -> Iterator[Loop]:
    right = _addressed(buffers, value.operands[1])
    depth = Depth(value.operands[1].shape[-2], left.strides[-1], right.strides[-2], folds=folds)
    a = Access(buffers[left.root], left.offset, (*left.strides[:-1], 0))
    b = Access(buffers[right.root], right.offset, (*right.strides[:-2], 0, right.strides[-1]))
    target, dtype = _target(buffers, value), value.dtype
    if value.shape[-1] != 1:  # one column is a plain sum
        yield Loop(value.shape, (Instr("dot", dtype, (), (a, b), depth),), (Store(target, 0, overwrites=True),))
        return
    steps = zip((a, b, target), (depth.left_stride, depth.right_stride, 0), strict=True)
    a, b, target = (access._replace(strides=(*access.strides, step)) for access, step in steps)
    body = Body()
    product = body.add(Instr("mul", dtype, tuple(body.add(Instr("load", dtype, (), (x,))) for x in (a, b))))
    stores = (Store(target, product, "add", overwrites=True),)
    yield Loop((*value.shape, depth.length), body.finish(), stores, frozenset({len(value.shape)}))


def _lower_packed_matmul(buffers: _Buffers, value: Value) -> Iterator[Loop]:
    (x, words), (packing,) = value.operands, value.attrs
    layouts = [_addressed(buffers, operand) for operand in value.operands]
    left, right = (Access(buffers[layout.root], layout.offset, layout.strides) for layout in layouts)
    if left.strides[-1] != 1 and packing.depth != 1:
        left = yield from _densely(x, left)
    if flat_stride(words.shape, right.strides) != 1:
        right = yield from _densely(words, right)
    still = (0,) * (len(x.shape) - 1)
    operands = left._replace(strides=(*left.strides[:-1], 0)), right._replace(strides=(*still, words.shape[1]))
    dot = Instr("dot", value.dtype, (), operands, Depth(packing.depth, 1, 0, packing=packing))
    yield Loop(value.shape, (dot,), (Store(_target(buffers, value), 0, overwrites=True),))


def _lower_conv(buffers: _Buffers, value: Value) -> Iterator[Loop]:
    (image, filters), (slides, groups) = value.operands, value.attrs
    layouts = [_addressed(buffers, operand) for operand in value.operands]
    right, left = (Access(buffers[layout.root], layout.offset, layout.strides) for layout in layouts)
    if right.strides[-1] != 1 and image.shape[-1] != 1:
        right = yield from _densely(image, right)
    if flat_stride(filters.shape[1:], left.strides[1:]) is None:
        left = yield from _densely(filters, left)
    count, channels = filters.shape[:2]
    each = count // groups if isinstance(count, int) else count
    patches = Patches(image.shape[0], groups, each, channels, slides, image.shape[2:], (*right.strides[2:-1], 1))
    left_stride = flat_stride(filters.shape[1:], left.strides[1:]) or 0
    depth = Depth(volume(filters.shape[1:]), left_stride, right.strides[1], patches)
    still = (0,) * len(slides)
    operands = (
        left._replace(strides=(0, left.strides[0], *still)),
        right._replace(strides=(right.strides[0], 0, *still)),
    )
    store = Store(_target(buffers, value), 0, overwrites=True)
    yield Loop(value.shape, (Instr("dot", value.dtype, (), operands, depth),), (store,))


def _lower_conv_last(buffers: _Buffers, value: Value) -> Iterator[Loop]:
    (image, filters, *_), (slides, method) = value.operands, value.attrs
    layouts = [_addressed(buffers, operand) for operand in value.operands]
    right, left, *guards = (Access(buffers[layout.root], layout.offset, layout.strides) for layout in layouts)
    if right.strides[-1] != 1 and image.shape[-1] != 1:
        right = yield from _densely(image, right)
    if flat_stride(filters.shape[1:], left.strides[1:]) is None or (method.is_packed and left.strides != (1,)):
        left = yield from _densely(filters, left)
    (count, channels, *_), slides = method.shape, (Slide(1, image.shape[0]), *slides)
    patches = Patches(1, method.groups, count, channels, slides, image.shape[:-1], right.strides[:-1], method)
    depth = Depth(volume(method.shape[1:]), flat_stride(filters.shape[1:], left.strides[1:]) or 0, 1, patches)
    still = (0,) * len(value.shape)
    operands = (
        left._replace(strides=(*still[1:], left.strides[0])),
        *(x._replace(strides=still) for x in (right, *guards)),
    )
    store = Store(_target(buffers, value), 0, overwrites=True)
    yield Loop(value.shape, (Instr("dot", value.dtype, (), operands, depth),), (store,))


def _lower_contiguous(buffers: _Buffers, value: Value) -> Iterator[Loop]:
    yield _fill(buffers, _target(buffers, value), value.operands[0], overwrites=True)


def _lower_recurrence(buffers: _Buffers, value: Value) -> Iterator[Lowered]:
    (initial, *given), (_, reverse, packing), states = value.operands, value.attrs, _target(buffers, value)
    start = states.moved(0, (value.shape[0] - 1) * reverse)
    yield _fill(buffers, start._replace(strides=start.strides[1:]), initial)
    layouts = [_addressed(buffers, operand) for operand in given]
    weights, *sequences = (Access(buffers[layout.root], layout.offset, layout.strides) for layout in layouts)
    if packing and flat_stride(packing.words, weights.strides) != 1:
        weights = yield from _densely(given[0], weights)
    yield lower_turns(value, states, weights, sequences)


def _lower_order(buffers: _Buffers, value: Value) -> Iterator[Lowered]:
    (keys,), (count, method) = value.operands, value.attrs
    layout = _addressed(buffers, keys)
    source = Access(buffers[layout.root], layout.offset, layout.strides)
    if source.offset != 0 or (keys.size != 1 and flat_stride(keys.shape, source.strides) != 1):
        source = yield from _densely(keys, source)
    assert source.buffer is not None
    scratch = Buffer("scratch", keys.dtype, 2 * (keys.shape[-1] + 2 * MARGIN))  # each key with its position
    yield Sort(source.buffer, buffers[value], scratch, volume(keys.shape[:-1]), keys.shape[-1], count, method)


def _densely(value: Value, source: Access) -> Generator[Loop, None, Access]:
    copy = Access(Buffer("temporary", value.dtype, value.size), 0, dense_strides(value.shape))
    yield copy_loop(value.shape, source, copy)
    return copy


_RULES: dict[str, Callable[[_Buffers, Value], Iterator[Lowered]]] = {
    "reduce": _lower_reduce,
    "cumsum": _lower_cumsum,
    "concat": _lower_concat,
    "update": _lower_update,
    "scatter": _lower_scatter,
    "put": _lower_scatter,
    "matmul": _lower_matmul,
    "contract": _lower_contract,
    "packed_matmul": _lower_packed_matmul,
    "conv": _lower_conv,
    "conv_last": _lower_conv_last,
    "contiguous": _lower_contiguous,
    "order": _lower_order,
    "recurrence": _lower_recurrence,
}


def without_unit_axes(loop: Loop) -> Loop:
    """One spelling for equal loops, so that fusion can compare them."""
    if 1 in loop.shape:
        loop = loop.with_axes([axis for axis, size in enumerate(loop.shape) if size != 1])
    if loop.reduced or not any(store.combine for store in loop.stores):
        return loop
    return replace(loop, stores=tuple(store._replace(combine=None) for store in loop.stores))


def _staged(loop: Loop) -> list[Loop]:
    """A loop that reads, at other points, the memory that it writes must go through a temporary."""
    (store,) = loop.stores
    readers = [instr for instr in loop.body if any(access.buffer in loop.writes for access in instr.accesses)]
    if all(instr.is_plain_load and instr.accesses == (store.access,) and not store.combine for instr in readers):
        return [loop]
    dtype = loop.body[store.value].dtype
    shape = tuple(1 if axis in loop.reduced and not loop.is_scan else size for axis, size in enumerate(loop.shape))
    strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, dense_strides(shape), strict=True))
    stage = Access(Buffer("temporary", dtype, volume(shape)), 0, strides)
    first = replace(loop, stores=(store._replace(access=stage),))
    return [first, without_unit_axes(copy_loop(shape, stage, store.access))]
