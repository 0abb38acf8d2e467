"""The kernel of softmax attention. Lanes run along the queries, so no maximum or sum ever crosses them.

A block of keys at a time: register tiles give its scores, those become weights in place, and tiles add its values.
Keys at the end of a block are left out if their bias puts them below the floor whatever their scores are.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sot_kernels.codegen import vector_math
from sot_kernels.codegen.block_copy import BlockCopy
from sot_kernels.codegen.emitter import Function, Int, Reg, Variable, joined
from sot_kernels.codegen.epilogue import block_access, emit_block
from sot_kernels.codegen.lanes import lane_mask
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.paired_operands import in_any_lane
from sot_kernels.codegen.threads import ceil_div
from sot_kernels.codegen.tiles import Tile, row_ranges
from sot_kernels.ir.sizes import estimate
from sot_kernels.loops.steps import Loop, Store
from sot_kernels.schedule import costs
from sot_kernels.schedule.costs import KEY_BLOCK, TILE_ROWS
from sot_kernels.schedule.flash import Flash
from sot_kernels.schedule.flattening import part_of
from sot_kernels.schedule.softmax import FLOOR
from sot_kernels.target import Target

_KIND = "float"
_LOWEST = float(np.finfo("float32").min)
_LARGEST = 2.0**30  # score or value: such a value with a weight at the floor adds less than 1e-18
_UNROLLED = 3  # keys, which divide a tile's rows


@dataclass(frozen=True)
class SoftmaxBlock:
    """Turns a vector of columns of scores into weights, and updates its maxima, its totals and its weighted sums.

    In all of these, rows are a panel apart. The bias has a row for each key, or just a number.
    """

    bias: str | None  # "rows" or "numbers"

    def emit(self, target: Target) -> Function:
        fn = Function("void", ["ptr", "ptr", "i64", "ptr", "ptr", "i64"])
        scores, bias, keys, state, sums, width = fn.parameters
        lanes, pitch = costs.lanes(target, "float32"), costs.panel_width(target, "float32")
        old, total = (state.at(row * pitch, _KIND).load(_KIND, lanes) for row in range(2))
        peaks = [Variable(old) for _ in range(_UNROLLED)]
        for some in _unrolled(fn, keys):
            for key, peak in zip(some, peaks, strict=False):
                logit = (place := scores.at(key * pitch, _KIND)).load(_KIND, lanes)
                if self.bias:
                    stride, count = (pitch, lanes) if self.bias == "rows" else (1, 1)
                    place.store(logit := logit + bias.at(key * stride, _KIND).load(_KIND, count))
                peak.set(_larger(logit, peak.get()))
        new = functools.reduce(_larger, (peak.get() for peak in peaks))

        def weights(logits: Reg) -> Reg:
            shifted = logits - new
            return vector_math.exp_of_logit(target, (shifted < FLOOR).select(FLOOR, shifted))

        added = Variable(fn.reg(0, _KIND).splat(lanes))
        for some in _unrolled(fn, keys):
            places = joined([scores.at(key * pitch, _KIND) for key in some])
            places.store(powers := weights(places.load(_KIND, lanes)))
            added.set(added.get() + functools.reduce(Reg.__add__, powers.parts()))
        decay = weights(old)
        state.store(new)
        state.at(pitch, _KIND).store(total.intrinsic("fmuladd", decay, added.get()))
        with fn.when(in_any_lane([new > old])), fn.loop(width) as row:
            place = sums.at(row * pitch, _KIND)
            place.store(place.load(_KIND, lanes) * decay)
        return fn


def emit_flash(frame: Frame, loop: Flash) -> None:
    fn, flash = frame.fn, _Flash(frame, loop)
    keys, reach = frame.size(loop.shape[1]), flash.start()
    with fn.loop(keys, step=KEY_BLOCK) as first:
        count = fn.minimum(keys - first, KEY_BLOCK)
        count = fn.reg(count if loop.bias is None else flash.needed_keys(first, count, reach))
        with fn.when(count > 0):
            flash.add_block(first, count)
    flash.finish()


class _Flash:
    def __init__(self, frame: Frame, loop: Flash) -> None:
        self.frame, self.fn, self.loop = frame, frame.fn, loop
        self.lanes, self.pitch = costs.lanes(frame.target, "float32"), costs.panel_width(frame.target, "float32")
        width = estimate(loop.shape[2])  # it is known
        self.rows, self.width = frame.size(loop.shape[0]), width
        self.given = [frame.origins[instr.accesses[0]] for instr in loop.body[:5]]
        heights = width, width, 2, KEY_BLOCK
        self.queries, self.sums, self.state, self.scores = (self.fn.stack(_KIND, n * self.pitch) for n in heights)
        if loop.bias is not None:
            self.by_key = block_access("float32", KEY_BLOCK)
            flat = Loop((), loop.body, (Store(self.by_key._replace(strides=(KEY_BLOCK, 1, 0)), loop.bias),))
            self.bias_loop = part_of(flat, flat.stores, {})
            self.is_by_query = any(access.strides[0] != 0 for access in self.bias_loop.accesses[:-1])
            self.bias, self.turned = (self.fn.stack(_KIND, KEY_BLOCK * self.pitch) for _ in range(2))

    def start(self) -> Reg:
        """Transpose and scale the queries. Returns a bound on the magnitude of the scores."""
        fn, zero = self.fn, self.fn.reg(0, _KIND).splat(self.lanes)
        down = self.frame.size(self.loop.body[0].accesses[0].strides[0])
        self.frame.call(BlockCopy(True), self.given[0], down, self.width, self.rows, self.queries, self.pitch)
        key_peak, value_peak = (place.load(_KIND) for place in self.given[3:])
        reach = Variable(zero)
        for column, mask in self._vectors():
            size = Variable(zero)
            with fn.loop(self.width) as row:
                place = self.queries.at(row * self.pitch + column, _KIND)
                place.store(query := mask.select(place.load(_KIND, self.lanes), 0) * self.loop.scale)
                size.set(size.get() + query.intrinsic("fabs"))
                self.sums.at(row * self.pitch + column, _KIND).store(zero)
            self._decline_unless((size.get() * key_peak < _LARGEST) & (value_peak < _LARGEST))
            reach.set(_larger(size.get() * key_peak, reach.get()))
            self.state.at(column, _KIND).store(zero + _LOWEST)
            self.state.at(self.pitch + column, _KIND).store(zero)
        return _across_lanes("fmax", reach.get())

    def needed_keys(self, first: Int, count: Int, reach: Reg) -> Reg:
        """Compute the bias of a block, and count the keys up to the last that may have a weight above the floor."""
        fn, frame, rows = self.fn, self.frame.moved(1, first), self.rows if self.is_by_query else 1
        block = self.bias_loop.with_axes([0, 1], (1, 1))
        origins = {
            new: frame.origins[old] for old, new in zip(self.bias_loop.accesses[:-1], block.accesses, strict=False)
        }
        emit_block(replace(frame, origins={**origins, self.by_key: self.bias}), block, rows, count)
        least = Variable(fn.reg(-_LOWEST, _KIND).splat(self.lanes))
        for column, mask in self._vectors():
            peak = self.state.at(column, _KIND).load(_KIND, self.lanes)
            least.set((mask & (peak < least.get())).select(peak, least.get()))
        limit, needed = _across_lanes("fmin", least.get()) + (FLOOR - reach), Variable(fn.reg(0))
        with fn.loop(count, step=self.lanes) as key:
            is_low = Variable(fn.reg(True, "i1").splat(self.lanes))
            with fn.loop(rows) as row:
                is_low.set(is_low.get() & (self.bias.at(row * KEY_BLOCK + key, _KIND).load(_KIND, self.lanes) < limit))
            counts = in_any_lane([lane_mask(fn, self.lanes, count - key) & ~is_low.get()])
            needed.set(counts.select(fn.reg(fn.minimum(key + self.lanes, count)), needed.get()))
        return needed.get()

    def add_block(self, first: Int, count: Reg) -> None:
        fn, frame, pitch, width = self.fn, self.frame, self.pitch, self.width
        keys, values = (start.at(first * width, _KIND) for start in self.given[1:3])
        for vectors in self._tile_widths():
            with fn.loop(count, step=TILE_ROWS) as key:
                operands = keys.at(key * width, _KIND), width, 1, self.queries, pitch, width
                self._call(TILE_ROWS, vectors, operands, self.scores.at(key * pitch, _KIND), adds=0)
        kind = None if self.loop.bias is None else "rows" if self.is_by_query else "numbers"
        if kind == "rows":
            frame.call(BlockCopy(True), self.bias, KEY_BLOCK, count, self.rows, self.turned, pitch)
        for column, _ in self._vectors():
            scores, state, sums = (block.at(column, _KIND) for block in (self.scores, self.state, self.sums))
            bias = self.turned.at(column, _KIND) if kind == "rows" else self.bias if kind else scores
            frame.call(SoftmaxBlock(kind), scores, bias, count, state, sums, width)
        for vectors in self._tile_widths():
            for height, row in row_ranges(fn, width, [*filter(None, (TILE_ROWS, width % TILE_ROWS))]):
                weighted = values.at(row, _KIND), 1, width, self.scores, pitch, count
                self._call(height, vectors, weighted, self.sums.at(row * pitch, _KIND), adds=1)

    def finish(self) -> None:
        fn, result = self.fn, self.loop.stores[0].access
        for column, mask in self._vectors():
            total = self.state.at(self.pitch + column, _KIND).load(_KIND, self.lanes)
            self._decline_unless((total >= 0.5) | ~mask)  # the largest logit has the weight 1, if it is finite
            inverse = fn.reg(1, _KIND) / total
            with fn.loop(self.width) as row:
                place = self.sums.at(row * self.pitch + column, _KIND)
                place.store(place.load(_KIND, self.lanes) * inverse)
        target = self.frame.origins[result], self.frame.size(result.strides[0])
        self.frame.call(BlockCopy(True), self.sums, self.pitch, self.rows, self.width, *target)

    def _decline_unless(self, holds: Reg) -> None:
        with self.fn.when(in_any_lane([~holds])):
            self.frame.origins[self.loop.stores[1].access].store(self.fn.reg(0, "i8"))
            self.fn.ret()

    def _vectors(self) -> Iterator[tuple[Int, Reg]]:
        """Loop over the vectors of queries, with the mask of those that exist."""
        with self.fn.loop(self.rows, step=self.lanes) as column:
            yield column, lane_mask(self.fn, self.lanes, self.rows - column)

    def _tile_widths(self) -> Iterator[int]:
        needed = ceil_div(self.rows, self.lanes)
        if isinstance(needed, int):
            yield needed
            return
        for vectors in range(1, self.pitch // self.lanes + 1):
            with self.fn.when(needed.eq(vectors)):
                yield vectors

    def _call(self, rows: int, vectors: int, operands: tuple[Int, ...], block: Reg, adds: int) -> None:
        self.frame.call(Tile("float32", rows, vectors), *operands, self.pitch, block, self.pitch, adds, block, 0)


def _unrolled(fn: Function, count: Reg) -> Iterator[list[Int]]:
    whole = count - count % _UNROLLED
    for first, stop, step in ((0, whole, _UNROLLED), (whole, count, 1)):
        with fn.loop(stop, first, step) as start:
            yield [start + i for i in range(step)]


def _larger(a: Reg, b: Reg) -> Reg:
    """`b`, if either is NaN."""
    return (a > b).select(a, b)


def _across_lanes(name: str, x: Reg) -> Reg:
    return x.fn.call(f"llvm.vector.reduce.{name}.{x.suffix}", _KIND, x)
