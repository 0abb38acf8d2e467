"""Activations, rounded into the blocks that a dot-product instruction reads."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from sot_kernels.codegen.emitter import Function, Reg, joined
from sot_kernels.codegen.lanes import lane_mask
from sot_kernels.codegen.packed_tiles import OFFSET_AT, SCALE_AT, recast
from sot_kernels.codegen.tiles import row_ranges
from sot_kernels.ir.precisions import CODE_ZERO, LARGEST_CODE, LEAST_PEAK
from sot_kernels.schedule import costs
from sot_kernels.schedule.instructions import Instruction
from sot_kernels.target import Target

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_MAGNITUDE = 0x7FFFFFFF
_PIECE = 16  # codes that are stored together
_ROWS = costs.TILE_ROWS  # whose codes are made side by side, to share the steps across lanes

_Load: TypeAlias = Callable[[], Reg]  # of one block of each row


@dataclass(frozen=True)
class RoundingTile:
    """Some dense rows of float32, whose strides are in bytes. Zeros fill the blocks after each row's end."""

    instruction: Instruction

    def emit(self, target: Target) -> Function:
        fn = Function("void", ["ptr", "i64", "ptr", "i64", "i64", "i64", "i64"])
        source, source_pitch, rounded, pitch, rows, length, blocks = fn.parameters
        instruction, block, whole = self.instruction, self.instruction.block, length // self.instruction.block
        lanes = instruction.lanes(target)
        heights = (min(_ROWS, lanes), 1) if instruction.operand == "int8" else (1,)
        for first, stop in ((0, whole), (whole, blocks)):
            for height, row in row_ranges(fn, (stop > first).select(rows, 0), heights[-1:] if first else heights):
                with fn.loop(stop, first) as number:
                    mask = lane_mask(fn, block, length - number * block) if first else None
                    starts = _rows(source.at(number * (4 * block) + row * source_pitch), source_pitch, height)
                    places = _rows(rounded.at(number * instruction.block_bytes + row * pitch), pitch, height)
                    load = functools.partial(starts.load, "float", block, mask)
                    _STORES[instruction.operand](instruction, lanes, places, load)
        return fn


def _rows(start: Reg, pitch: Reg, count: int) -> Reg:
    return joined([start.at(row * pitch) for row in range(count)])


def _store_bfloat16(_: Instruction, __: int, places: Reg, load: _Load) -> None:
    bits = recast(x := load(), "i32")
    nearest = x.ne(x).select(_MAGNITUDE, bits + 0x7FFF + (bits >> 16 & 1))
    places.store(recast(nearest, "i16").shuffled(range(1, 2 * x.lanes, 2)))


def _store_codes(instruction: Instruction, lanes: int, places: Reg, load: _Load) -> None:
    """Magnitudes are compared as integers, among which NaN is the largest, so that it reaches the scale."""
    sizes = recast(x := load(), "i32") & _MAGNITUDE
    if instruction.form == "pairs":
        sizes = _larger(sizes, recast(x + x.shuffled([lane ^ 1 for lane in range(x.lanes)]), "i32") & _MAGNITUDE)
    largest, owners = _across_lanes(_larger, sizes, lanes)
    peaks = recast(largest.intrinsic("smax", int(np.float32(LEAST_PEAK).view(np.int32))), "float")
    scales, inverses = peaks * (1 / LARGEST_CODE), x.fn.reg(LARGEST_CODE, "float") / peaks
    places.at(SCALE_AT).store(joined([scales.lane(lane) for lane in owners]))
    codes = recast(load() * joined([inverses.shuffled([lane] * x.lanes) for lane in owners]) + _ROUNDER, "i32")
    for start in range(0, x.lanes, _PIECE):
        places.at(start).store(codes.shuffled(range(start, start + _PIECE)).convert("trunc", "i8"))
    offsets = _across_lanes(operator.add, codes, lanes)[0] * -CODE_ZERO  # the rounder's own bits overflow
    places.at(OFFSET_AT).store(joined([offsets.lane(lane) for lane in owners]))


def _larger(a: Reg, b: Reg) -> Reg:
    return a.intrinsic("smax", b)


def _across_lanes(combine: Callable[[Reg, Reg], Reg], blocks: Reg, lanes: int) -> tuple[Reg, Sequence[int]]:
    """One vector with the reduction of each block, and the lane that holds each. Two blocks share every step."""
    pieces = (blocks.shuffled(range(start, start + lanes)) for start in range(0, blocks.lanes, lanes))
    vectors, distance = functools.reduce(combine, pieces).parts(), lanes
    owners = [0] * len(vectors)
    for level in range(lanes.bit_length() - 1):
        distance //= 2
        own = [lane + lanes * bool(lane & distance) for lane in range(lanes)]
        others = [lane ^ distance for lane in own]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [combine(a if a is b else a.shuffled(own, b), a.shuffled(others, b)) for a, b in pairs]
        owners = [lane + distance * (block >> level & 1) for block, lane in enumerate(owners)]
    return vectors[0], owners


_STORES: dict[str, Callable[[Instruction, int, Reg, _Load], None]] = {
    "float32": lambda _, __, places, load: places.store(load()),
    "bfloat16": _store_bfloat16,
    "int8": _store_codes,
}
