"""Products with a key-value cache. It is read once, a tile of keys at a time, and may be copied meanwhile."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Int, Reg, Variable, joined
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.threads import ceil_div
from sot_kernels.codegen.tiles import across_lanes, row_ranges
from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.sizes import dense_strides, estimate, volume
from sot_kernels.loops.steps import Access
from sot_kernels.schedule import costs
from sot_kernels.schedule.plan import KeyTiles, Product

_KEYS_TOGETHER = 4  # their scores share the additions across lanes
_MOST_VECTORS = 5  # in a strip of values


def emit_key_tiles(frame: Frame, loop: Product, schedule: KeyTiles) -> None:
    _KeyTiles(frame, loop, schedule).emit(frame)


class _Tile(NamedTuple):
    """Some keys of one head, and as many rows of the cache that are fetched while it is computed."""

    head: Frame
    first: Int
    keys: Int
    fetched: Frame  # at the first of those rows
    step: Int  # between them


class _KeyTiles:
    def __init__(self, frame: Frame, loop: Product, schedule: KeyTiles) -> None:
        dot = loop.product
        self.fn, self.loop, self.schedule, self.kind = frame.fn, loop, schedule, IN_MEMORY[dot.dtype]
        (self.left, self.cache), self.result = dot.accesses, loop.stores[0].access
        self.copy = loop.stores[1].access if loop.stores[1:] else None
        self.lanes, self.itemsize = costs.lanes(frame.target, dot.dtype), DTYPES[dot.dtype].itemsize
        axes = (dot.attr.length, dot.attr.right_stride), (loop.shape[-1], self.cache.strides[-1])
        (keys, stride), (width, _) = axes if schedule.sums_keys else axes[::-1]
        self.keys, self.stride, self.width = frame.size(keys), frame.size(stride), estimate(width)
        self.ahead = costs.keys_ahead(estimate(stride) * self.itemsize) * self.stride
        self.rows_axis = len(loop.shape) - 2
        self.is_run = (stride, *(self.cache.strides[axis] for axis in schedule.heads), 1) == dense_strides(
            (keys, *(loop.shape[axis] for axis in schedule.heads), width)
        )
        self.streams: Reg | None = None  # which spares reading the lines that a copy replaces, if they are whole
        if self.copy and self.width * self.itemsize % costs.LINE_BYTES == 0:
            nbytes = frame.size(volume(loop.shape[:-2])) * self.keys * (self.width * self.itemsize)
            is_aligned = (frame.origins[self.copy].convert("ptrtoint", "i64") & costs.LINE_BYTES - 1).eq(0)
            self.streams = is_aligned & (self.fn.reg(nbytes) >= schedule.least_streamed)

    def emit(self, frame: Frame) -> None:
        fn, shape, schedule = self.fn, self.loop.shape, self.schedule
        batch = [axis for axis in range(self.rows_axis) if axis not in schedule.heads]
        first, stop = frame.share.of(fn, frame.size(volume(shape[axis] for axis in batch)) * schedule.parts)
        each = ceil_div(self.keys, schedule.parts * costs.KEY_TILE) * costs.KEY_TILE
        self._prefetch_start(frame)
        with self._points(frame, batch) as (sample, number):
            skipped = number * schedule.parts
            with fn.loop(fn.minimum(stop - skipped, schedule.parts), fn.maximum(first - skipped, 0)) as part:
                self._part(sample, part, part * each, fn.minimum(part * each + each, self.keys))
        if self.streams:
            fn.op("void", 1, "fence seq_cst")  # no later store, such as a barrier's, may pass those that stream

    def _prefetch_start(self, frame: Frame) -> None:
        """No earlier tile asks for the first, and a short cache has only a few."""
        if self.is_run:
            with self.fn.loop(
                self.fn.minimum(self.ahead, self.keys * self.stride), 0, costs.LINE_BYTES // self.itemsize
            ) as place:
                frame.origins[self.cache].at(place, self.kind).prefetch()

    def _part(self, frame: Frame, part: Int, start: Int, stop: Int) -> None:
        fn, heads = self.fn, self.schedule.heads
        if self.schedule.sums_keys:
            frame = self._shifted(frame, [self.result], part * frame.size(volume(self.loop.shape)))
            with self._points(frame, [*heads, self.rows_axis]) as (row, _), fn.loop(self.width, 0, self.lanes) as x:
                row.origins[self.result].at(x, self.kind).store(fn.reg(0, self.kind).splat(self.lanes))
        with fn.loop(stop, start, costs.KEY_TILE) as first, self._points(frame, heads) as (head, number):
            count, fetched = fn.minimum(stop - first, costs.KEY_TILE), filter(None, (self.cache, self.copy))
            if self.is_run:  # memory is fastest in order, so the heads fetch the tile's rows one after another
                rows = self._shifted(frame, fetched, first * self.stride + number * count * self.width)
            else:
                rows = self._shifted(head, fetched, first * self.stride)
            tile = _Tile(head, first, count, rows, self.width if self.is_run else self.stride)
            (self._add_values if self.schedule.sums_keys else self._score_keys)(tile)

    def _fetch(self, tile: _Tile, row: Int) -> None:
        """Copy a row, and prefetch one of a later tile. Spread among the arithmetic, that keeps the memory busy."""
        source, columns = tile.fetched.origins[self.cache].at(row * tile.step, self.kind), self._columns(self.width)
        for column in range(0, self.width, costs.LINE_BYTES // self.itemsize):
            source.at(self.ahead + column, self.kind).prefetch()
        if self.copy is None:
            return
        start = tile.fetched.origins[self.copy].at(row * tile.step, self.kind)
        places = joined([start.at(column, self.kind) for column in columns])
        vectors = joined([source.at(column, self.kind) for column in columns]).load(self.kind, self.lanes)
        if self.streams:
            with self.fn.when(self.streams):
                places.stream(vectors)
        with self.fn.when(~self.streams if self.streams else self.fn.reg(1, "i1")):
            places.store(vectors)

    def _score_keys(self, tile: _Tile) -> None:
        fn, kind, lanes = self.fn, self.kind, self.lanes
        for together, index in row_ranges(fn, tile.keys, (min(_KEYS_TOGETHER, lanes), 1)):
            with fn.loop(index + together, index) as row:
                self._fetch(tile, row)
            keys = joined([self._row(tile, index + key) for key in range(together)])
            with self._points(tile.head, [self.rows_axis]) as (query, _):
                sums = fn.reg(0, kind).splat(lanes)
                for column in self._columns(self.width):
                    factor = query.origins[self.left].at(column, kind).load(kind, lanes)
                    sums = factor.intrinsic("fmuladd", keys.at(column, kind).load(kind, lanes), sums)
                (scores,) = across_lanes(sums.parts())
                query.origins[self.result].at(tile.first + index, kind).store(scores)

    def _add_values(self, tile: _Tile) -> None:
        fn, head, rows = self.fn, tile.head, estimate(self.loop.shape[-2])
        vectors = next(n for n in range(_MOST_VECTORS, 0, -1) if self.width // self.lanes % n == 0)
        height = costs.even_part(rows, head.target.registers // (2 * vectors))
        for together, row in row_ranges(fn, rows, (height, rows % height or 1)):
            with fn.loop(self.width, step=vectors * self.lanes) as column:
                columns = [column + x for x in self._columns(vectors * self.lanes)]
                blocks = [head.moved(self.rows_axis, row + below) for below in range(together)]
                self._add_block(tile, blocks, columns, fn.reg(row + column).eq(0))

    def _add_block(self, tile: _Tile, rows: Sequence[Frame], columns: Sequence[Int], fetches: Reg) -> None:
        fn, kind, lanes = self.fn, self.kind, self.lanes
        sums = [[Variable(fn.reg(0, kind).splat(lanes)) for _ in columns] for _ in rows]
        with fn.loop(tile.keys) as index:
            with fn.when(fetches):
                self._fetch(tile, index)
            values = [self._row(tile, index).at(column, kind).load(kind, lanes) for column in columns]
            along = (tile.first + index) * tile.head.size(self.loop.product.attr.left_stride)
            for row, totals in zip(rows, sums, strict=True):
                weight = row.origins[self.left].at(along, kind).load(kind)
                for value, total in zip(values, totals, strict=True):
                    total.set(value.intrinsic("fmuladd", weight, total.get()))
        places = joined([row.origins[self.result].at(column, kind) for row in rows for column in columns])
        places.store(places.load(kind, lanes) + joined([total.get() for totals in sums for total in totals]))

    def _shifted(self, frame: Frame, accesses: Iterable[Access], elements: Int) -> Frame:
        return replace(
            frame, origins={**frame.origins, **{x: frame.origins[x].at(elements, self.kind) for x in accesses}}
        )

    def _row(self, tile: _Tile, index: Int) -> Reg:
        return tile.head.origins[self.cache].at((tile.first + index) * self.stride, self.kind)

    def _columns(self, width: int) -> range:
        return range(0, width, self.lanes)

    @contextmanager
    def _points(self, frame: Frame, axes: Sequence[int]) -> Iterator[tuple[Frame, Int]]:
        """Loop over these axes, and number their points."""
        number: Int = 0
        with ExitStack() as loops:
            for axis in axes:
                index = loops.enter_context(self.fn.loop(size := frame.size(self.loop.shape[axis])))
                frame, number = frame.moved(axis, index), number * size + index
            yield frame, number
