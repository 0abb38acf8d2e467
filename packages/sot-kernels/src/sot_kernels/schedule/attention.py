"""Attention that never stores its scores.

Products, and whatever works row by row between them, take turns on a tile of rows. So any mask, scale, bias or
dropout may stand there, and each keeps its exact meaning. A plain softmax first tries the kernel in `flash.py`.
A backward pass is tiled alike, and the gradients of its keys and values are summed over the tiles.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.sizes import Size, dense_strides, inner_product, may_exceed, quotient, volume
from sot_kernels.loops.steps import Access, Buffer, Depth, Instr, Loop, Lowered, Store, copy_loop
from sot_kernels.schedule import costs
from sot_kernels.schedule.axes import ordered
from sot_kernels.schedule.chains import Chain, find_chain
from sot_kernels.schedule.flash import as_flash, may_flash
from sot_kernels.schedule.plan import Nest, Step
from sot_kernels.schedule.products import as_gemm
from sot_kernels.schedule.softmax import as_softmax
from sot_kernels.schedule.tiling import count_users, tile_rows
from sot_kernels.target import Target

_LOOK_AHEAD = 32  # steps from the first product to the last


def tile_attention(steps: Sequence[Lowered], target: Target) -> Iterator[Step]:
    users, pending = count_users(steps), list(reversed(steps))
    while pending:
        first = pending[-1]
        is_candidate = isinstance(first, Loop) and (_has_large_scores(first, target) or may_flash(first))
        found = find_chain(pending[: -_LOOK_AHEAD - 1 : -1], users) if is_candidate else None
        if found and isinstance(first, Loop):
            rest = [*pending[: -found.steps], *reversed(found.after)]
            direct = _storing_for(found.chain, rest[-1], users) if rest else None
            if scheduled := _scheduled(direct or found.chain, first, users, target):
                yield from (*found.before, *scheduled)
                pending = rest[:-1] if direct else rest
                continue
        yield pending.pop()


def _scheduled(chain: Chain, scores: Loop, users: Counter[Buffer], target: Target) -> list[Step] | None:
    first, *_, last = chain.loops
    is_private = not chain.crossing and sum(bool(loop.dot) for loop in chain.loops) == 2
    is_private &= all(buffer in chain.row_lengths for loop in chain.loops[:-1] for buffer in loop.writes)
    is_private &= not any(last.writes & loop.reads for loop in chain.loops)
    logits = as_softmax(chain.loops, len(chain.leading)) if is_private and last.dot and may_flash(scores) else None
    if logits is None and not _has_large_scores(scores, target):
        return None
    tiled = [_tiled(chain, users, target)]
    return (logits and as_flash(first, last, logits, tiled, target)) or tiled


def _storing_for(chain: Chain, copy: Lowered, users: Counter[Buffer]) -> Chain | None:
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
    if (
        not is_whole
        or 0 in source.strides
        or any(target.buffer in loop.reads for loop in (*chain.loops, *chain.crossing))
    ):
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


def _has_large_scores(loop: Loop, target: Target) -> bool:
    if loop.dot is None or len(loop.shape) < 2 or may_exceed(loop.dot.attr.length, costs.WIDEST_HEAD):
        return False
    rows, columns = loop.shape[-2:]
    is_large = may_exceed(volume(loop.shape), costs.cached_elements(target, loop.dot.dtype))
    return is_large and may_exceed(rows, costs.STREAMED_ROWS) and may_exceed(columns, costs.SHORT_ROW)


def _tiled(chain: Chain, users: Counter[Buffer], target: Target) -> Step:
    *batch, rows = chain.leading
    height, nest = costs.attention_rows(target, chain.loops[0].shape[-1]), Nest("tile")
    scratch = _scratch(chain, height)
    with nest.points(tuple(batch)) as point:
        loops = [_with_right_packed(loop.at(point), nest, target) for loop in chain.loops]
        sums = [_Sum.of(loop.at(point)) for loop in chain.crossing]
        nest.steps += (total.start() for total in sums)
        with nest.tiles(rows, height, is_independent=not sums) as (first, count):

            def moved(access: Access) -> Access:
                if access.buffer not in scratch:
                    return access.moved(0, first)
                buffer, pitch = scratch[access.buffer]
                strides = dense_strides((*chain.leading, chain.row_lengths[access.buffer]))
                offset = access.offset - inner_product(point, strides[: len(batch)])
                return Access(buffer, offset, (pitch, *access.strides[1:]))

            body: list[Step] = []
            for loop in (replace(loop.map_accesses(moved), shape=(height, *loop.shape[1:])) for loop in loops):
                shape = (count, *loop.shape[1:])
                body.append(
                    replace(as_gemm(loop, target, is_cached=True), shape=shape)
                    if loop.dot
                    else ordered(replace(loop, shape=shape))
                )
            body += (total.add(moved, height, count, target) for total in sums)
            nest.steps += tile_rows(body, count_users(body) + users)
        nest.steps += (total.finish() for total in sums)
    return nest.finish()


class _Sum(NamedTuple):
    """A product whose depth is the rows of the chain. Each tile adds its part to scratch."""

    loop: Loop
    dot: Instr
    place: Access

    @classmethod
    def of(cls, loop: Loop) -> _Sum:
        assert loop.dot is not None
        sums = Buffer("scratch", loop.dot.dtype, volume(loop.shape))
        return cls(loop, loop.dot, Access(sums, 0, dense_strides(loop.shape)))

    def start(self) -> Loop:
        zero = Instr("const", self.dot.dtype, attr=bytes(DTYPES[self.dot.dtype].itemsize))
        return ordered(Loop(self.loop.shape, (zero,), (Store(self.place, 0),)))

    def add(self, moved: Callable[[Access], Access], height: int, count: Size, target: Target) -> Loop:
        """`moved` takes an access whose first axis is the rows to the current tile."""
        depth, dtype = self.dot.attr, self.dot.dtype
        walks = zip(self.dot.accesses, (depth.left_stride, depth.right_stride), strict=True)
        tiles = [moved(access._replace(strides=(step, *access.strides))) for access, step in walks]
        operands = tuple(tile._replace(strides=tile.strides[1:]) for tile in tiles)
        dot = Instr("dot", dtype, (), operands, Depth(height, tiles[0].strides[0], tiles[1].strides[0]))
        body = dot, Instr("load", dtype, (), (self.place,)), Instr("add", dtype, (0, 1))
        full = as_gemm(Loop(self.loop.shape, body, (Store(self.place, 2),)), target, is_cached=True)
        return full.with_dot(dot._replace(attr=dot.attr._replace(length=count)))

    def finish(self) -> Loop:
        """The product's epilogue."""
        return ordered(self.loop.with_dot(Instr("load", self.dot.dtype, (), (self.place,))))


def _scratch(chain: Chain, height: int) -> dict[Buffer, tuple[Buffer, Size]]:
    """The tile of each local buffer, and its pitch. A buffer may take the place of a dead one, to spare the cache."""
    tiles: dict[Buffer, tuple[Buffer, Size]] = {}
    free: list[Buffer] = []
    for position, loop in enumerate(chain.loops):
        for buffer in (x for x in chain.row_lengths if x in loop.writes and x not in tiles):
            pitch = costs.padded_pitch(chain.row_lengths[buffer])
            dead = next((x for x in free if (x.dtype, x.length) == (buffer.dtype, height * pitch)), None)
            free = [x for x in free if x is not dead]
            tiles[buffer] = dead or Buffer("scratch", buffer.dtype, height * pitch), pitch
        later = count_users([*chain.loops[position + 1 :], *chain.crossing])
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
