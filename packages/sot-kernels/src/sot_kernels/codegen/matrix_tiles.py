"""The micro-kernel of packed products on Intel's matrix unit, AMX. A block of a strip is one of its tile registers."""

from __future__ import annotations

from dataclasses import dataclass

from sot_kernels.codegen.emitter import Function, Int, Reg, joined
from sot_kernels.codegen.packed_tiles import OFFSET_AT, SCALE_AT, TILE_PARAMETERS
from sot_kernels.ir.precisions import STRIP
from sot_kernels.schedule.costs import LINE_BYTES
from sot_kernels.schedule.instructions import STEPS, Instruction
from sot_kernels.target import Target

_LEFT, _RIGHT = 4, (5, 6, 7)  # tile registers. The first four hold the sums.
_TILE_BYTES = STEPS * LINE_BYTES
_PALETTE_AT, _WIDTHS_AT, _HEIGHTS_AT = 0, 16, 48  # in a configuration


@dataclass(frozen=True)
class MatrixTile:
    """Takes the arguments of a `PackedTile`, whose weights are widened, and then the number of rows.

    It configures the unit and releases it, so no other code of the process has to know.
    """

    instruction: Instruction
    strips: int

    def emit(self, target: Target) -> Function:
        fn, strips = Function("void", [*TILE_PARAMETERS, "i64"]), range(self.strips)
        left, down, right, across, blocks, sums, sums_across, pitch, adds, stored, apart, ahead, gap, rows = (
            fn.parameters
        )
        has_scales = self.instruction.operand == "int8"
        totals, integers = (fn.stack("i8", count * self.strips * _TILE_BYTES) for count in (1, 2))

        def row_of(tiles: Reg, row: Int) -> Reg:
            return joined([tiles.at(row * LINE_BYTES).at(strip * _TILE_BYTES) for strip in strips])

        def multiply(block: Int) -> None:
            _unit(fn, "x86.tileloadd64", [_LEFT], left.at(block * self.instruction.block_bytes), down)
            for strip in strips:
                weights = _RIGHT[strip % len(_RIGHT)]
                _unit(fn, "x86.tileloadd64", [weights], right.at(strip * across + block * _TILE_BYTES), LINE_BYTES)
                _unit(fn, self.instruction.intrinsics[0], [strip, _LEFT, weights])
            with fn.loop(STEPS) as line:
                joined([stored.at(strip * apart) for strip in strips]).at(
                    ahead + (block * STEPS + line) * gap // 2
                ).prefetch(2)

        def take_sums(tiles: Reg) -> None:
            for strip in strips:
                _unit(fn, "x86.tilestored64", [strip], tiles.at(strip * _TILE_BYTES), LINE_BYTES)
                _unit(fn, "x86.tilezero", [strip])

        _configure(fn, rows)  # which also clears every register
        if has_scales:
            with fn.loop(rows) as row:
                row_of(totals, row).store(fn.reg(0, "float").splat(STRIP))
            # While the unit multiplies one block, the vector units scale the sums of the one before.
            with fn.loop(blocks + 1) as block:
                with fn.when(blocks > block):
                    multiply(block)
                    take_sums(integers.at((block & 1) * (self.strips * _TILE_BYTES)))
                with fn.when(fn.reg(block) > 0), fn.loop(rows) as row:
                    codes = left.at(row * down + (block - 1) * self.instruction.block_bytes)
                    exact = row_of(integers.at((~block & 1) * (self.strips * _TILE_BYTES)), row).load("i32", STRIP)
                    terms = (exact + codes.at(OFFSET_AT).load("i32")).convert("sitofp", "float")
                    total = row_of(totals, row).load("float", STRIP)
                    row_of(totals, row).store(terms.intrinsic("fmuladd", codes.at(SCALE_AT).load("float"), total))
        else:
            with fn.loop(blocks) as block:
                multiply(block)
            take_sums(totals)
        _unit(fn, "x86.tilerelease", [])
        with fn.loop(rows) as row:
            results = row_of(totals, row).load("float", STRIP)
            if has_scales:
                results *= joined([stored.at(strip * apart) for strip in strips]).load("float", STRIP)
            places = joined([sums.at(row * pitch + strip * sums_across) for strip in strips])
            places.store(adds.ne(0).select(results + places.load("float", STRIP), results))
        return fn


def _configure(fn: Function, rows: Reg) -> None:
    configuration = fn.stack("i8", LINE_BYTES)
    configuration.store(fn.reg(0, "i8").splat(LINE_BYTES))
    configuration.at(_PALETTE_AT).store(fn.reg(1, "i8"))
    for register in range(_RIGHT[-1] + 1):
        configuration.at(_WIDTHS_AT + 2 * register).store(fn.reg(LINE_BYTES, "i16"))
        height = fn.reg(STEPS) if register in _RIGHT else rows
        configuration.at(_HEIGHTS_AT + register).store(height.convert("trunc", "i8"))
    _unit(fn, "x86.ldtilecfg", [], configuration)


def _unit(fn: Function, intrinsic: str, registers: list[int], *others: Int) -> None:
    fn.call(f"llvm.{intrinsic}", "void", *(fn.reg(register, "i8") for register in registers), *others)
