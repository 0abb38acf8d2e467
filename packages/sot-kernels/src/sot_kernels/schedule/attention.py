"""Attention that never stores its scores.

Two products, and whatever works row by row between them, take turns on a tile of rows. So any mask, scale, bias or
dropout may stand there, and each keeps its exact meaning. A plain softmax first tries the kernel in `flash.py`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from sot_kernels.ir.sizes import Shape, Size, dense_strides, estimate, inner_product, may_exceed, quotient, volume
from sot_kernels.loops.fusion import must_precede
from sot_kernels.loops.steps import Access, Buffer, Loop, Lowered, copy_loop
from sot_kernels.schedule import costs
from sot_kernels.schedule.axes import ordered
from sot_kernels.schedule.flash import as_flash, may_flash
from sot_kernels.schedule.plan import Nest, Step
from sot_kernels.schedule.products import as_gemm
from sot_kernels.schedule.softmax import as_softmax
from sot_kernels.schedule.tiling import count_users, local_buffers, tile_rows
from sot_kernels.target import Target

_LOOK_AHEAD = 16  # steps from the first product to the second


class _Chain(NamedTuple):
    leading: Shape  # the batch and then the rows, with which every loop begins
    loops: list[Loop]
    row_lengths: dict[Buffer, Size]  # of the buffers that no other step needs


def tile_attention(steps: Sequence[Lowered], target: Target) -> Iterator[Step]:
    users, position = count_users(steps), 0
    while position < len(steps):
        members, others = _between_products(steps[position : position + _LOOK_AHEAD], target)
        end = position + len(members) + len(others)
        if members and (chain := _as_chain(members, users)):
            direct = _storing_for(chain, steps[end], users) if end < len(steps) else None
            if scheduled := _scheduled(direct or chain, members[0], users, target):
                yield from (*others, *scheduled)
                position = end + bool(direct)
                continue
        yield steps[position]
        position += 1


def _scheduled(chain: _Chain, scores: Loop, users: Counter[Buffer], target: Target) -> list[Step] | None:
    first, *_, last = chain.loops
    is_private = all(buffer in chain.row_lengths for loop in chain.loops[:-1] for buffer in loop.writes)
    is_private &= not any(last.writes & loop.reads for loop in chain.loops)
    logits = as_softmax(chain.loops, len(chain.leading)) if is_private and may_flash(scores) else None
    if logits is None and not _has_large_scores(scores, target):
        return None
    tiled = [_tiled(chain, users, target)]
    return (logits and as_flash(first, last, logits, tiled, target)) or tiled


def _storing_for(chain: _Chain, copy: Lowered, users: Counter[Buffer]) -> _Chain | None:
    """The chain with its result put where the next step would copy it, as when that joins the heads again."""
    last = chain.loops[-1]
    if not (isinstance(copy, Loop) and len(copy.body) == len(copy.stores) == len(last.stores) == 1):
        return None
    if not copy.body[0].is_plain_load or copy.reduced or copy.is_scatter:
        return None
    (source, target), (store,) = copy.accesses, last.stores
    result = store.access.buffer
    if result is None or source.buffer is not result or result.role != "temporary" or users[result] != 2:
        return None
    is_whole = volume(copy.shape) == volume(last.shape) == result.length and source.offset == store.access.offset == 0
    if not is_whole or 0 in source.strides or any(target.buffer in loop.reads for loop in chain.loops):
        return None

    def moved(length: Size, stride: Size) -> Size | None:
        for size, old, new in zip(copy.shape, source.strides, target.strides, strict=True):
            if (steps := quotient(stride, old)) and quotient(size, steps * length):
                return steps * new
        return None

    strides = tuple(filter(None, map(moved, last.shape, store.access.strides)))
    if len(strides) != len(last.shape) or strides[-1] != 1:
        return None
    last = replace(last, stores=(store._replace(access=target._replace(strides=strides)),))
    return chain._replace(loops=[*chain.loops[:-1], last])


def _between_products(steps: Sequence[Lowered], target: Target) -> tuple[list[Loop], list[Lowered]]:
    """The loops from a product with large scores to the next that reads them, and the steps that can go before."""
    first = steps[0]
    if not (isinstance(first, Loop) and (_has_large_scores(first, target) or may_flash(first))):
        return [], []
    members = [first]
    others: list[Lowered] = []
    for step in steps[1:]:
        if not any(must_precede(member, step) for member in members):
            others.append(step)
        elif not isinstance(step, Loop):
            break
        else:
            members.append(step)
            if step.dot:
                return (members, others) if any(member.reduced for member in members) else ([], [])
    return [], []


def _has_large_scores(loop: Loop, target: Target) -> bool:
    if loop.dot is None or len(loop.shape) < 2 or may_exceed(loop.dot.attr.length, costs.WIDEST_HEAD):
        return False
    rows, columns = loop.shape[-2:]
    is_large = may_exceed(volume(loop.shape), costs.cached_elements(target, loop.dot.dtype))
    return is_large and may_exceed(rows, costs.STREAMED_ROWS) and may_exceed(columns, costs.SHORT_ROW)


def _as_chain(members: Sequence[Loop], users: Counter[Buffer]) -> _Chain | None:
    """None, unless each row of each loop needs only the same row of the loops before it."""
    leading = members[0].shape[:-1]
    prefixes = [_prefix(loop, volume(leading)) for loop in members]
    # Loops may spell the batch in different axes, so cut it wherever any of them does.
    ends = sorted({volume(prefix[:n]) for prefix in prefixes for n in range(len(prefix) + 1)}, key=estimate)
    lengths = [quotient(outer, inner) for inner, outer in pairwise(ends)]
    leading = tuple(length for length in lengths if length is not None)
    if not all(prefixes) or len(leading) != len(lengths):
        return None
    loops = [_split(loop, prefix, ends, leading) for loop, prefix in zip(members, prefixes, strict=True)]
    if not all(loop.dot is None or _is_product_of_rows(loop, len(leading)) for loop in loops):
        return None
    inside = count_users(loops)
    shared = [buffer for loop in loops for buffer in loop.writes if inside[buffer] > 1 or buffer in loop.reads]
    local = local_buffers(loops, users)
    row_lengths = {buffer: _row_length(loops, buffer, leading) for buffer in (*shared, *local)}
    if not all(row_lengths.values()) or not loops[0].writes & set(local):
        return None
    return _Chain(leading, loops, {buffer: row_lengths[buffer] for buffer in local})


def _prefix(loop: Loop, rows: Size) -> Shape:
    """The first axes of a loop, if they are not reduced and have so many points."""
    kept = min(loop.reduced, default=len(loop.shape))
    prefixes = () if loop.is_scatter else (loop.shape[:n] for n in range(1, kept + 1))
    return next((prefix for prefix in prefixes if volume(prefix) == rows), ())


def _split(loop: Loop, prefix: Shape, ends: Sequence[Size], leading: Shape) -> Loop:
    for axis in reversed(range(len(prefix))):
        start, stop = (ends.index(volume(prefix[:n])) for n in (axis, axis + 1))
        loop = loop.split(axis, leading[start:stop])
    return loop


def _is_product_of_rows(loop: Loop, rank: int) -> bool:
    assert loop.dot is not None
    (left, right), depth = loop.dot.accesses, loop.dot.attr
    is_plain = not (depth.patches or depth.folds or depth.packing) and len(loop.shape) == rank + 1
    return is_plain and right.strides[-2] == 0 and left.strides[-1] == 0


def _row_length(loops: Sequence[Loop], buffer: Buffer, leading: Shape) -> Size:
    """`n`, if row `i` of every loop touches only the elements from `i * n` up to `(i + 1) * n`. Otherwise 0."""
    length, rank = quotient(buffer.length, volume(leading)) or 0, len(leading)
    for loop in loops:
        if buffer in loop.gathered or (loop.dot and loop.dot.accesses[1].buffer is buffer):
            return 0
        for access in (access for access in loop.accesses if access.buffer is buffer):
            shape, strides = loop.shape[rank:], access.strides[rank:]
            if loop.dot and access == loop.dot.accesses[0]:
                shape, strides = (*shape, loop.dot.attr.length), (*strides, loop.dot.attr.left_stride)
            room = length - access.offset - inner_product((size - 1 for size in shape), strides)
            is_inside = all(isinstance(x, int) and x >= 0 for x in (access.offset, *strides, room - 1))
            if not is_inside or access.strides[:rank] != dense_strides((*leading, length))[:rank]:
                return 0
    return length


def _tiled(chain: _Chain, users: Counter[Buffer], target: Target) -> Step:
    *batch, rows = chain.leading
    height, nest = costs.attention_rows(target, chain.loops[0].shape[-1]), Nest("tile")
    scratch = _scratch(chain, height)
    with ExitStack() as stack:
        point = stack.enter_context(nest.points(tuple(batch)))
        loops = [_with_right_packed(loop.at(point), nest, target) for loop in chain.loops]
        first, count = stack.enter_context(nest.tiles(rows, height))

        def moved(access: Access) -> Access:
            if access.buffer not in scratch:
                return access.moved(0, first)
            buffer, pitch = scratch[access.buffer]
            start = inner_product(
                point, dense_strides((*chain.leading, chain.row_lengths[access.buffer]))[: len(batch)]
            )
            return Access(buffer, access.offset - start, (pitch, *access.strides[1:]))

        body: list[Step] = []
        for loop in (replace(loop.map_accesses(moved), shape=(height, *loop.shape[1:])) for loop in loops):
            shape = (count, *loop.shape[1:])
            body.append(
                replace(as_gemm(loop, target, is_cached=True), shape=shape)
                if loop.dot
                else ordered(replace(loop, shape=shape))
            )
        nest.steps += tile_rows(body, count_users(body) + users)
    return nest.finish()


def _scratch(chain: _Chain, height: int) -> dict[Buffer, tuple[Buffer, Size]]:
    """The tile of each local buffer, and its pitch. A buffer may take the place of a dead one, to spare the cache."""
    tiles: dict[Buffer, tuple[Buffer, Size]] = {}
    free: list[Buffer] = []
    for position, loop in enumerate(chain.loops):
        for buffer in (x for x in chain.row_lengths if x in loop.writes and x not in tiles):
            pitch = costs.padded_pitch(chain.row_lengths[buffer])
            dead = next((x for x in free if (x.dtype, x.length) == (buffer.dtype, height * pitch)), None)
            free = [x for x in free if x is not dead]
            tiles[buffer] = dead or Buffer("scratch", buffer.dtype, height * pitch), pitch
        later = count_users(chain.loops[position + 1 :])
        free += (tile for x, (tile, _) in tiles.items() if x in loop.reads and x not in later)
    return tiles


def _with_right_packed(loop: Loop, nest: Nest, target: Target) -> Loop:
    """Pack the keys or the values once, for all the tiles of a head."""
    if (dot := loop.dot) is None:
        return loop
    (left, right), depth, columns = dot.accesses, dot.attr, loop.shape[-1]
    panel, lanes = costs.panel_width(target, dot.dtype), costs.lanes(target, dot.dtype)
    pitch = min(panel, columns + -columns % lanes) if isinstance(columns, int) else panel
    width = columns + (-columns % pitch if isinstance(columns, int) else pitch)
    packed = Buffer("scratch", dot.dtype, depth.length * width)
    with nest.tiles(columns, panel, is_independent=False) as (start, count):
        source = right._replace(strides=(depth.right_stride, right.strides[-1])).moved(1, start)
        nest.steps.append(copy_loop((depth.length, count), source, Access(packed, start * depth.length, (pitch, 1))))
    operands = left, Access(packed, 0, (0, 1))
    return loop.with_dot(dot._replace(accesses=operands, attr=depth._replace(right_stride=pitch, is_packed=True)))
