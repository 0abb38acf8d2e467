"""Activations, rounded into the blocks that a dot-product instruction reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sot_kernels.codegen.emitter import Function, Reg
from sot_kernels.codegen.lanes import lane_mask
from sot_kernels.codegen.packed_tiles import OFFSET_AT, SCALE_AT, recast
from sot_kernels.ir.precisions import CODE_ZERO, LARGEST_CODE, LEAST_PEAK
from sot_kernels.schedule.instructions import Instruction
from sot_kernels.target import Target

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_MAGNITUDE = 0x7FFFFFFF


@dataclass(frozen=True)
class RoundingTile:
    """Some dense rows of float32, whose strides are in bytes. Zeros fill the blocks after each row's end."""

    instruction: Instruction

    @property
    def name(self) -> str:
        return f"rounding_{self.instruction.name}"

    def emit(self, target: Target) -> Function:
        fn = Function("void", ["ptr", "i64", "ptr", "i64", "i64", "i64", "i64"])
        source, source_pitch, rounded, pitch, rows, length, blocks = fn.parameters
        block, whole = self.instruction.block, length // self.instruction.block
        for first, stop in ((0, whole), (whole, blocks)):
            with fn.when(stop > first), fn.loop(rows) as row, fn.loop(stop, first) as number:
                mask = lane_mask(fn, block, length - number * block) if first is whole else None
                x = source.at(row * source_pitch + number * (4 * block)).load("float", block, mask)
                place = rounded.at(row * pitch + number * self.instruction.block_bytes)
                _STORES[self.instruction.operand](self.instruction, place, x)
        return fn


def _store_bfloat16(_: Instruction, place: Reg, x: Reg) -> None:
    bits = recast(x, "i32")
    nearest = x.ne(x).select(_MAGNITUDE, bits + 0x7FFF + (bits >> 16 & 1))
    place.store(recast(nearest, "i16").shuffled(range(1, 2 * x.lanes, 2)))


def _store_codes(instruction: Instruction, place: Reg, x: Reg) -> None:
    """Magnitudes are compared as integers, among which NaN is the largest, so that it reaches the scale."""
    fn, sizes = x.fn, recast(x, "i32") & _MAGNITUDE
    if instruction.form == "pairs":
        pairs = x + x.shuffled([lane ^ 1 for lane in range(x.lanes)])
        sizes = sizes.intrinsic("smax", recast(pairs, "i32") & _MAGNITUDE)
    largest = fn.call(f"llvm.vector.reduce.smax.{sizes.suffix}", "i32", sizes)
    peak = recast(largest.intrinsic("smax", int(np.float32(LEAST_PEAK).view(np.int32))), "float")
    codes = recast(x * (fn.reg(LARGEST_CODE, "float") / peak) + _ROUNDER, "i32")
    total = fn.call(f"llvm.vector.reduce.add.{codes.suffix}", "i32", codes)
    place.store(codes.convert("trunc", "i8"))
    place.at(SCALE_AT).store(peak * (1 / LARGEST_CODE))
    place.at(OFFSET_AT).store(total * -CODE_ZERO)  # the bits of the rounder overflow, and leave nothing


_STORES: dict[str, Callable[[Instruction, Reg, Reg], None]] = {
    "float32": lambda _, place, x: place.store(x),
    "bfloat16": _store_bfloat16,
    "int8": _store_codes,
}
