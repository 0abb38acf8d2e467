"""Attention for a few queries over a key-value cache, which is bound by the traffic of that cache.

A cache that grows is copied for each token, since the caller may keep or write the old one. The product that reads the
new cache takes over that copy, so each element comes from memory once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sot_kernels.ir.sizes import Shape, Size, dense_strides, estimate, may_exceed, volume
from sot_kernels.loops.fusion import must_precede
from sot_kernels.loops.layouts import reshaped_strides
from sot_kernels.loops.lowering import without_unit_axes
from sot_kernels.loops.steps import Access, Body, Buffer, Instr, Loop, Store
from sot_kernels.schedule import costs
from sot_kernels.schedule.axes import with_unit_axis
from sot_kernels.schedule.plan import KeyTiles, Product, Step
from sot_kernels.target import Target

_LOOK_BACK = 32  # steps from a product to the copy of its cache


class _Read(NamedTuple):
    """A product whose right operand has a dense row for each key."""

    loop: Loop
    dot: Instr
    sums_keys: bool
    keys: Size
    stride: Size  # from key to key
    width: int

    @property
    def cache(self) -> Access:
        return self.dot.accesses[1]


class _Past(NamedTuple):
    """The first keys of a cache, where they lie before they are copied."""

    position: int  # of the copy, among the steps
    source: Access
    keys: Size


def schedule_cache_reads(steps: Sequence[Step], target: Target) -> list[Step]:
    result: list[Step] = []
    lasting = sum(x.nbytes for x in {x for step in steps for x in step.reads} if isinstance(x.nbytes, int))
    for step in steps:
        read = _as_read(step, target) if type(step) is Loop else None
        past = read and _find_past(read, result)
        if read and (past or _is_long(read)):
            if past:
                del result[past.position]
            result += _in_key_tiles(read, past, costs.least_streamed_copy(target, lasting))
        else:
            result.append(step)
    return result


def _as_read(loop: Loop, target: Target) -> _Read | None:
    if loop.dot is None or loop.dot.attr != type(loop.dot.attr)(*loop.dot.attr[:3]):
        return None
    if len(loop.shape) < 2 or loop.dot.accesses[1].strides[-2] != 0:
        loop = with_unit_axis(loop, len(loop.shape) - 1)
    dot = loop.dot
    assert dot is not None
    (rows, columns), depth, across = loop.shape[-2:], dot.attr, dot.accesses[1].strides[-1]
    sums_keys = across == 1
    keys, stride, width = (depth.length, depth.right_stride, columns) if sums_keys else (columns, across, depth.length)
    if not isinstance(width, int) or width > costs.WIDEST_HEAD or width % costs.lanes(target, dot.dtype):
        return None
    is_fit = not may_exceed(rows, costs.DOT_ROWS) and (sums_keys or depth.left_stride == depth.right_stride == 1)
    return _Read(loop, dot, sums_keys, keys, stride, width) if is_fit and dot.dtype.startswith("float") else None


def _is_long(read: _Read) -> bool:
    """A single matrix of known size is a weight, which has schedules of its own."""
    return may_exceed(read.keys, costs.LONG_CACHE) and (any(read.cache.strides[:-2]) or not isinstance(read.keys, int))


def _find_past(read: _Read, earlier: Sequence[Step]) -> _Past | None:
    """The copy that fills the cache, but for a few new keys, if it can wait until the product."""
    for position in reversed(range(len(earlier))[-_LOOK_BACK:]):
        copy = earlier[position]
        if type(copy) is Loop and copy.writes == {read.cache.buffer} and (past := _as_past(read, copy, position)):
            passed = earlier[position + 1 :]
            can_wait = all(not must_precede(copy, step) or _fills_another_piece(step, copy) for step in passed)
            others = (access.buffer for access in read.loop.accesses if access is not read.cache)
            is_apart = read.cache.buffer not in others and not copy.reads & read.loop.writes
            return past if can_wait and is_apart else None
    return None


def _fills_another_piece(step: Step, copy: Loop) -> bool:
    if type(step) is not Loop or step.reads & copy.writes or step.writes & copy.reads:
        return False
    return not any(
        store.overwrites or store.shift is not None for store in step.stores if store.access.buffer in copy.writes
    )


def _as_past(read: _Read, copy: Loop, position: int) -> _Past | None:
    if (
        len(copy.accesses) != 2
        or len(copy.body) != 1
        or not copy.body[0].is_plain_load
        or copy.reduced
        or copy.is_scatter
    ):
        return None
    (source, target), cache = copy.accesses, read.cache
    if target.offset != cache.offset or read.stride not in target.strides:
        return None
    keys = copy.shape[target.strides.index(read.stride)]
    if not isinstance(new := read.keys - keys, int) or not 0 < new <= costs.DOT_ROWS:
        return None
    # The two loops may spell the batch in different axes, so compare them in the order of memory.
    shape, strides = (*read.loop.shape[:-2], keys, read.width), (*cache.strides[:-2], read.stride, 1)
    order = sorted(range(len(shape)), key=lambda axis: -estimate(strides[axis]))
    in_order = tuple(shape[axis] for axis in order)
    written, given = (reshaped_strides(copy.shape, access.strides, in_order) for access in (target, source))
    if volume(shape) != volume(copy.shape) or written != tuple(strides[axis] for axis in order) or given is None:
        return None
    found = tuple(given[order.index(axis)] for axis in range(len(shape)))
    moved = Access(source.buffer, source.offset, (*found[:-2], *cache.strides[-2:]))
    return _Past(position, moved, keys) if found[-2:] == strides[-2:] else None


def _in_key_tiles(read: _Read, past: _Past | None, least_streamed: int) -> Iterator[Loop]:
    loop, dot = read.loop, read.dot
    heads = [axis for axis in range(len(loop.shape) - 2) if estimate(read.cache.strides[axis]) < estimate(read.stride)]
    parts = costs.cache_parts(volume(size for axis, size in enumerate(loop.shape[:-2]) if axis not in heads))
    count = parts + bool(past) if read.sums_keys else 1
    is_direct = len(loop.body) == len(loop.stores) == count == 1 and loop.stores[0].access.strides[-1] == 1
    sums = Buffer("temporary", dot.dtype, count * volume(loop.shape))
    terms = [Access(sums, term * volume(loop.shape), dense_strides(loop.shape)) for term in range(count)]
    terms = [loop.stores[0].access] if is_direct else terms

    schedule = KeyTiles(read.sums_keys, tuple(heads), parts, least_streamed if past else 0)
    store = Store(terms[0], 0, overwrites=True)
    if past is None:
        yield Product(loop.shape, (dot,), (store,), schedule=schedule)
    else:
        depth = dot.attr._replace(length=past.keys) if read.sums_keys else dot.attr
        body = (
            dot._replace(accesses=(dot.accesses[0], past.source), attr=depth),
            Instr("load", dot.dtype, (), (past.source,)),
        )
        shape = loop.shape if read.sums_keys else (*loop.shape[:-1], past.keys)
        yield Product(shape, body, (store, Store(read.cache, 1)), schedule=schedule)
        yield _new_keys(read, past.keys, terms[-1])
    if not is_direct:
        yield without_unit_axes(_epilogue(loop, terms))


def _new_keys(read: _Read, first: Size, result: Access) -> Loop:
    """The rest of the product, as a plain sum."""
    depth, (left, right) = read.dot.attr, read.dot.accesses
    steps = zip((left, right, result), (depth.left_stride, depth.right_stride, 0), strict=True)
    axis = len(read.loop.shape) - (not read.sums_keys)
    *operands, result = (x._replace(strides=(*x.strides, step)).moved(axis, first) for x, step in steps)
    shape: Shape = (*read.loop.shape, depth.length)
    shape = (*shape[:axis], read.keys - first, *shape[axis + 1 :])
    body = (*(Instr("load", read.dot.dtype, (), (x,)) for x in operands), Instr("mul", read.dot.dtype, (0, 1)))
    return without_unit_axes(Loop(shape, body, (Store(result, 2, "add"),), frozenset({len(shape) - 1})))


def _epilogue(loop: Loop, terms: Sequence[Access]) -> Loop:
    """The loop, with the sum of these terms in the place of its "dot"."""
    body, moved = Body(), list[int]()
    for instr in loop.body:
        if instr.op == "dot":
            total, *others = (body.add(Instr("load", instr.dtype, (), (term,))) for term in terms)
            for other in others:
                total = body.add(Instr("add", instr.dtype, (total, other)))
            moved.append(total)
        else:
            moved.append(body.add(instr._replace(args=tuple(moved[arg] for arg in instr.args))))
    return Loop(loop.shape, body.finish(), tuple(store._replace(value=moved[store.value]) for store in loop.stores))
