"""The dot-product instructions with which packed matrices are multiplied, and the activations that each reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from sot_kernels.ir.precisions import PRECISIONS, Packing
from sot_kernels.schedule import costs
from sot_kernels.target import Target

STEPS = 16  # the words of each row and column in a block of the depth


@dataclass(frozen=True)
class Instruction:
    """It adds, to each 32-bit lane, the products of the weights in a word with the activations in another."""

    name: str
    operand: str  # the precision of both
    features: str  # that the target must have
    vector_bytes: int  # 0 stands for the target's
    form: Literal["fma", "dot", "pairs", "bytes", "matrix"]
    intrinsics: tuple[str, ...] = ()
    temporaries: int = 0  # registers
    is_signed: bool = False  # it takes each weight's code less 128, and not the unsigned code
    needs_trial: bool = False  # no machine that tests this project has it, so the user's must try it first

    def __str__(self) -> str:
        return self.name

    @property
    def block_bytes(self) -> int:
        """Of one row's activations. After codes come their scale, and the sum that cancels the weights' offset."""
        return 4 * STEPS + 8 * (self.operand == "int8")

    @property
    def block(self) -> int:
        return PRECISIONS[self.operand].block

    def lanes(self, target: Target) -> int:
        return (self.vector_bytes or target.vector_bytes) // 4

    def height(self, target: Target) -> int:
        """Of a full tile. One more row of registers holds the weights, and one register an activation."""
        if self.form == "matrix":
            return STEPS
        return min(costs.TILE_ROWS, (target.registers - 1 - self.temporaries) // 2 - 1)

    def vectors(self, target: Target, rows: int, is_streamed: bool) -> int:
        """The width of a tile. An integer sum needs a second register for its total, unless memory is the limit."""
        each = rows * (1 + (self.operand == "int8" and not is_streamed)) + 1
        return 4 if 4 * each + 1 + self.temporaries <= target.registers else 2


def _pairs(feature: str, vector_bytes: int, *intrinsics: str) -> Instruction:
    """Two products are added in 16 bits. Activations are scaled so that this cannot saturate."""
    return Instruction(f"pmaddubsw{8 * vector_bytes}", "int8", feature, vector_bytes, "pairs", intrinsics, 2)


# The best come first.
INSTRUCTIONS = (
    Instruction("tdpbsud", "int8", "amx-tile amx-int8 avx512vnni", 64, "matrix", ("x86.tdpbsud",), needs_trial=True),
    Instruction("vpdpbusd512", "int8", "avx512vnni avx512bw", 64, "dot", ("x86.avx512.vpdpbusd.512",)),
    _pairs("avx512bw", 64, "x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
    Instruction("vpdpbusd256", "int8", "avxvnni", 32, "dot", ("x86.avx512.vpdpbusd.256",)),
    _pairs("avx2", 32, "x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
    _pairs("ssse3", 16, "x86.ssse3.pmadd.ub.sw.128", "x86.sse2.pmadd.wd"),
    Instruction("sdot", "int8", "dotprod", 16, "dot", ("aarch64.neon.sdot.v4i32.v16i8",), 1, True, needs_trial=True),
    Instruction("bytes", "int8", "", 0, "bytes", temporaries=5),
    Instruction(
        "tdpbf16ps", "bfloat16", "amx-tile amx-bf16 avx512bf16", 64, "matrix", ("x86.tdpbf16ps",), needs_trial=True
    ),
    Instruction("vdpbf16ps", "bfloat16", "avx512bf16", 64, "dot", ("x86.avx512bf16.dpbf16ps.512",)),
    Instruction("bfdot", "bfloat16", "bf16", 16, "dot", ("aarch64.neon.bfdot.v4f32.v8bf16",), needs_trial=True),
    Instruction("fma", "float32", "", 0, "fma"),
)


def available(target: Target) -> list[Instruction]:
    features = set(target.features.split(","))
    return [x for x in INSTRUCTIONS if all(f"+{feature}" in features for feature in x.features.split())]


def best_instruction(target: Target, packing: Packing, matrices: bool = False) -> Instruction:
    """A matrix unit is chosen only if `matrices` allows it: it needs many rows."""
    usable = (x for x in available(target) if not x.needs_trial or x.name in target.trusted)
    fitting = (x for x in usable if x.operand in (packing.traits.operand, "float32"))
    return next(x for x in fitting if matrices or x.form != "matrix")
