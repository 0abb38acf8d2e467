"""One loop of the loop IR as nested, vectorised LLVM loops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from sot_kernels.codegen.arithmetic import IN_MEMORY, IN_REGISTERS, compute, identity_of
from sot_kernels.codegen.emitter import Function, Int, Reg, Variable, joined
from sot_kernels.codegen.lanes import fewest_lanes, lane_mask, store_first
from sot_kernels.codegen.threads import Share
from sot_kernels.codegen.tiles import AnyTile
from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.sizes import Shape, Size, remainder
from sot_kernels.loops.steps import Access, Buffer, Instr, Loop, Store
from sot_kernels.schedule.axes import rows_summed_together, scattered_accesses, vector_axis
from sot_kernels.schedule.costs import WIDEST_SHUFFLE
from sot_kernels.target import Target

INTERLEAVE = 4  # independent vectors in flight, which hides the latency of long chains
_MANY_VALUES = 32  # loads and stores: a body with more fills the registers by itself
_LONG_BODY = 200  # a body this costly has enough parallel work of its own, and is slow to compile

Callee: TypeAlias = AnyTile | Loop  # a function that kernels share


@dataclass(frozen=True)
class Frame:
    """What the code of a loop is written into, and where it finds its sizes and memory."""

    fn: Function
    target: Target
    size: Callable[[Size], Int]
    origins: Mapping[Access, Reg]  # each access at the point zero: a pointer, or else the number itself
    share: Share  # this thread's part of a product. Any other loop is called with only its thread's rows.
    scratch: Mapping[str, Reg]
    callees: dict[Callee, str]  # the names of those that have been called

    def call(self, callee: Callee, *arguments: Int, result: str = "void") -> Reg:
        """The reference is weak, since this function's object may come into a program that needs neither of them."""
        name = self.callees.setdefault(callee, f"callee{len(self.callees)}")
        return self.fn.call(name, result, *arguments, linkage="extern_weak")

    def knowing(self, sizes: Mapping[Size, Int]) -> Frame:
        return replace(self, size=lambda size: sizes[size] if size in sizes else self.size(size))

    def advance(self, access: Access, start: Reg, axis: int, steps: Int) -> Reg:
        if access.strides[axis] == 0:
            return start
        distance = steps if access.strides[axis] == 1 else steps * self.size(access.strides[axis])
        return start.at(distance, IN_MEMORY[access.buffer.dtype]) if access.buffer else start + distance

    @contextmanager
    def batches(self, sizes: Shape) -> Iterator[tuple[Frame, Int]]:
        """Loop over the leading axes, and number their points."""
        frame = self
        number: Int = 0
        with ExitStack() as loops:
            for axis, size in enumerate(map(self.size, sizes)):
                index = loops.enter_context(self.fn.loop(size))
                frame, number = frame.moved(axis, index), number * size + index
            yield frame, number

    def moved(self, axis: int, steps: Int) -> Frame:
        return replace(self, origins={a: self.advance(a, start, axis, steps) for a, start in self.origins.items()})


@dataclass(frozen=True)
class _Strip:
    """What one pass of the body covers along the vector axis."""

    vectors: int
    mask: Reg | None = None
    count: Int | None = None  # the elements that are left, if there is a mask


def emit_loop(frame: Frame, loop: Loop) -> None:
    nest = _Nest(frame, loop)
    nest.descend(replace(frame, origins={x: frame.origins[x] for x, _ in nest.bases.values()}), 0, None, {})


def computed(size: Size, named: Mapping[str, Reg]) -> Int:
    if isinstance(size, int):
        return size
    terms: list[list[Int]] = [[*map(named.__getitem__, names), *[k] * (k != 1 or not names)] for names, k in size.terms]
    return functools.reduce(operator.add, [functools.reduce(operator.mul, factors) for factors in terms])


class _Nest:
    def __init__(self, frame: Frame, loop: Loop) -> None:
        self.fn, self.target, self.loop = frame.fn, frame.target, loop
        self.axis = vector_axis(loop)
        self.kept = len(loop.shape) - len(loop.reduced)
        self.reductions = [store for store in loop.stores if store.combine]
        self.totals: dict[Store, list[Variable]] = {}
        self.summed_rows = rows_summed_together(loop)
        self.first_row: Int = 0
        self.bases = _bases(loop)
        # Each instruction is computed just inside the last axis on which it depends.
        self.depths: list[int] = []
        for instr in loop.body:
            axes = [axis + 1 for access in instr.accesses for axis, step in enumerate(access.strides) if step != 0]
            self.depths.append(max([0, *axes, *(self.depths[arg] for arg in instr.args)]))

        is_double = any(i.dtype == "float64" and i.op not in ("cast", "const") for i in loop.body)
        length = loop.shape[self.axis]
        self.lanes = fewest_lanes(frame.target.vector_bytes // (8 if is_double else 4), length, least=2)
        by_lane = scattered_accesses(loop, self.axis) or any(map(_divides_integers, loop.body))
        by_lane = by_lane or (loop.is_scatter and loop.stores[0].access.strides[self.axis] != 1)
        is_wide = len(loop.accesses) > _MANY_VALUES
        self.interleave = 1 if by_lane or is_wide else INTERLEAVE // (2 if loop.cost > _LONG_BODY else 1)
        if isinstance(length, int):
            self.interleave = max(1, min(self.interleave, length // self.lanes))

    def descend(self, frame: Frame, axis: int, strip: _Strip | None, outer: Mapping[int, Reg]) -> None:
        values = dict(outer)
        for position, instr in enumerate(self.loop.body):
            if self.depths[position] == axis:
                values[position] = self._instruction(frame, instr, strip, values)
        if axis == len(self.loop.shape):
            self._finish_point(frame, strip, values)
            return
        if axis == self.kept:
            self._start_totals(frame, strip)
        length = frame.size(self.loop.shape[axis])
        if axis == self.axis:
            with self._row_blocks(frame):
                for start, inner in self._strips(length):
                    self.descend(frame.moved(axis, start), axis + 1, inner, values)
        else:
            first = self.first_row if axis == self.kept else 0
            if axis == self.kept and self.summed_rows:
                length = self.fn.minimum(length, first + self.summed_rows)
            with self.fn.loop(length, first) as index:
                self.descend(frame.moved(axis, index), axis + 1, strip, values)
        if axis == self.kept and not self.loop.is_scan:
            self._store_totals(frame, strip)

    @contextmanager
    def _row_blocks(self, frame: Frame) -> Iterator[None]:
        """A tall sum of columns takes a few rows at a time. Between them, the totals wait in the result."""
        if not self.summed_rows:
            yield
            return
        with self.fn.loop(frame.size(self.loop.shape[-1]), step=self.summed_rows) as self.first_row:
            yield

    def _strips(self, length: Int) -> Iterator[tuple[Int, _Strip]]:
        """Full strips, and then single vectors, masked so that nothing past the end is touched."""
        width = self.lanes * self.interleave
        if isinstance(length, int) and length < width:
            yield 0, _Strip(1, lane_mask(self.fn, self.lanes, length), length)
            return
        known = remainder(self.loop.shape[self.axis], width)
        rest = length % width if known is None else known
        whole = length if known == 0 else length - rest
        with self.fn.loop(whole, step=width) as start:
            yield start, _Strip(self.interleave)
        if known != 0:
            with self.fn.loop(rest, step=self.lanes) as done:
                is_full, left = known is not None and known % self.lanes == 0, rest - done
                yield whole + done, _Strip(1) if is_full else _Strip(1, lane_mask(self.fn, self.lanes, left), left)

    def _instruction(self, frame: Frame, instr: Instr, strip: _Strip | None, values: Mapping[int, Reg]) -> Reg:
        operands = [values[arg] for arg in instr.args]
        if instr.op == "const":
            return self.fn.reg(np.frombuffer(instr.attr, instr.dtype)[0].item(), IN_REGISTERS[instr.dtype])
        if instr.op == "index":
            (access,) = instr.accesses
            return frame.origins[access] + self._lane_offsets(frame, access, strip)
        if instr.op == "load":
            loaded = self._load(frame, instr.accesses[0], strip, IN_MEMORY[instr.dtype], *operands)
            return loaded.ne(0) if instr.dtype == "bool" else loaded
        if instr.op == "fma":
            return operands[0].intrinsic("fmuladd", *operands[1:])
        return compute(self.target, instr.op, self.loop.body[instr.args[0]].dtype, instr.dtype, operands)

    def _start(self, frame: Frame, access: Access) -> Reg:
        base, nbytes = self.bases[access]
        return frame.origins[base].at(nbytes)

    def _lane_offsets(self, frame: Frame, access: Access, strip: _Strip | None) -> Int:
        if strip is None or access.strides[self.axis] == 0:
            return 0
        starts = range(0, strip.vectors * self.lanes, self.lanes)
        lanes = joined([self.fn.vector(range(start, start + self.lanes), "i64") for start in starts])
        return lanes * frame.size(access.strides[self.axis])

    def _load(self, frame: Frame, access: Access, strip: _Strip | None, kind: str, shift: Reg | None = None) -> Reg:
        start, stride = self._start(frame, access), access.strides[self.axis]
        if strip and shift and shift.lanes > 1:
            return start.at(shift + self._lane_offsets(frame, access, strip), kind).load(kind, self.lanes, strip.mask)
        start = start.at(shift or 0, kind)
        if strip is None or stride == 0:
            return start.load(kind)
        if isinstance(stride, int) and 1 < stride <= WIDEST_SHUFFLE:
            mask = self._spread_mask(stride, strip)
            return start.load(kind, mask.lanes, mask).shuffled(range(0, self.lanes * stride, stride))
        if stride == -1:
            backwards = range(self.lanes)[::-1]
            ends = joined([start.at(1 - (vector + 1) * self.lanes, kind) for vector in range(strip.vectors)])
            return ends.load(kind, self.lanes, strip.mask and strip.mask.shuffled(backwards)).shuffled(backwards)
        if stride != 1 and strip.mask is None:  # faster than the gather instruction
            scalars = [frame.advance(access, start, self.axis, lane).load(kind) for lane in range(self.lanes)]
            return self.fn.gathered(scalars, self.lanes)
        return self._addresses(frame, access, start, strip, kind).load(kind, self.lanes, strip.mask)

    def _spread_mask(self, stride: int, strip: _Strip) -> Reg:
        """The mask of a strided vector's elements, among all the memory that the vector spans."""
        span = range(self.lanes << (stride - 1).bit_length())
        owners = [i // stride if i % stride == 0 and i // stride < self.lanes else self.lanes for i in span]
        if isinstance(strip.count, Reg):
            return self.fn.vector(owners, "i32") < self.fn.reg(self.fn.minimum(strip.count, self.lanes)).convert(
                "trunc", "i32"
            )
        return self.fn.vector([int(owner < min(strip.count or self.lanes, self.lanes)) for owner in owners], "i1")

    def _addresses(self, frame: Frame, access: Access, start: Reg, strip: _Strip, kind: str) -> Reg:
        if access.strides[self.axis] == 1:
            return joined([start.at(vector * self.lanes, kind) for vector in range(strip.vectors)])
        return start.at(self._lane_offsets(frame, access, strip), kind)

    def _store(self, frame: Frame, store: Store, value: Reg, strip: _Strip | None) -> None:
        start, kind = self._start(frame, store.access), IN_MEMORY[self.loop.body[store.value].dtype]
        value = value.convert("zext", kind)
        stride = store.access.strides[self.axis]
        if strip is None or stride == 0:
            start.store(value if value.lanes == 1 else value.lane(0))
            return
        value = value.splat(self.lanes)
        if stride == 1:
            places = self._addresses(frame, store.access, start, strip, kind)
            store_first(self.target, places, value, strip.mask, strip.count or self.lanes)
        elif not self.target.has_cheap_masks and strip.mask is None:
            for lane in range(self.lanes):
                frame.advance(store.access, start, self.axis, lane).store(value.lane(lane))
        elif isinstance(stride, int) and 1 < stride <= WIDEST_SHUFFLE:
            mask = self._spread_mask(stride, strip)
            start.store(value.shuffled([i // stride % self.lanes for i in range(mask.lanes)]), mask)
        else:
            self._addresses(frame, store.access, start, strip, kind).store(value, strip.mask)

    def _scatter(self, frame: Frame, store: Store, value: Reg, shift: Reg, strip: _Strip) -> None:
        start, kind = self._start(frame, store.access), value.kind
        if store.access.strides[self.axis] == 1:
            places = self._addresses(frame, store.access, start.at(shift, kind), strip, kind)
            places.store(
                places.load(kind, self.lanes, strip.mask) + value if store.adds else value.splat(self.lanes), strip.mask
            )
            return
        # Two lanes may have the same index, so they add one at a time. Masked lanes add to a dummy element.
        offsets = (shift + self._lane_offsets(frame, store.access, strip)).splat(self.lanes)
        places, value = start.at(offsets, kind), value.splat(self.lanes)
        if strip.mask:
            places = strip.mask.select(places, self.fn.stack(kind))
        for lane in range(self.lanes):
            place = places.lane(lane)
            place.store(place.load(kind) + value.lane(lane) if store.adds else value.lane(lane))

    def _finish_point(self, frame: Frame, strip: _Strip | None, values: Mapping[int, Reg]) -> None:
        assert strip is not None, "the vector axis has been entered"
        for store in self.loop.stores:
            if store.shift is not None:
                self._scatter(frame, store, values[store.value], values[store.shift], strip)
                continue
            if not store.combine:
                self._store(frame, store, values[store.value], strip)
                continue
            parts = values[store.value].splat(self.lanes).parts()
            for vector, total in enumerate(self.totals[store][: strip.vectors]):
                old = total.get()
                new = self._combine(store, parts[vector % len(parts)], old)
                total.set(strip.mask.select(new, old) if strip.mask and not self.loop.is_scan else new)
        if self.loop.is_scan:
            self._store_totals(frame, strip)

    def _start_totals(self, frame: Frame, strip: _Strip | None) -> None:
        for store in self.reductions:
            dtype = self.loop.body[store.value].dtype
            start = self.fn.reg(identity_of(str(store.combine), dtype), IN_REGISTERS[dtype]).splat(self.lanes)
            self.totals[store] = [Variable(start) for _ in range(strip.vectors if strip else self.interleave)]
            if isinstance(self.first_row, Reg):
                with self.fn.when(self.first_row > 0):
                    load = Instr("load", dtype, (), (store.access,))
                    earlier = self._instruction(frame, load, strip, {}).splat(self.lanes).parts()
                    for total, part in zip(self.totals[store], earlier, strict=True):
                        total.set(part)

    def _store_totals(self, frame: Frame, strip: _Strip | None) -> None:
        for store in self.reductions:
            totals = [total.get() for total in self.totals[store]]
            self._store(frame, store, joined(totals) if strip else self._across_lanes(store, totals), strip)

    def _across_lanes(self, store: Store, totals: Sequence[Reg]) -> Reg:
        total = functools.reduce(functools.partial(self._combine, store), totals)
        while total.lanes > 2:
            half = total.lanes // 2
            total = self._combine(store, total.shuffled(range(half, 2 * half)), total.shuffled(range(half)))
        return self._combine(store, total.lane(1), total.lane(0))

    def _combine(self, store: Store, a: Reg, b: Reg) -> Reg:
        dtype = self.loop.body[store.value].dtype
        return compute(self.target, str(store.combine), dtype, dtype, (a, b))


def _bases(loop: Loop) -> dict[Access, tuple[Access, int]]:
    """Accesses that move together share one pointer. For each: the first of them, and the bytes from that to this."""
    firsts: dict[tuple[Buffer, Shape], Access] = {}
    bases = {access: (access, 0) for access in loop.accesses}
    for access in bases:
        if access.buffer:
            first = firsts.setdefault((access.buffer, access.strides), access)
            if isinstance(distance := access.offset - first.offset, int):
                bases[access] = first, distance * DTYPES[access.buffer.dtype].itemsize
    return bases


def _divides_integers(instr: Instr) -> bool:
    return instr.op in ("div", "fmod") and DTYPES[instr.dtype].kind != "f"
