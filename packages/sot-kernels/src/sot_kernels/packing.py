"""Constant matrices, rounded and laid out once for the products that read them."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from sot_kernels.arrays import lasting
from sot_kernels.compiler import Executable, compile_program
from sot_kernels.ir.composites import everywhere
from sot_kernels.ir.encoding import encode
from sot_kernels.ir.packed import decode
from sot_kernels.ir.precisions import PRECISIONS, STRIP, Packing
from sot_kernels.ir.primitives import Array
from sot_kernels.ir.program import CheckError, Program
from sot_kernels.ir.sizes import dim
from sot_kernels.ir.values import param
from sot_kernels.trials import try_instructions

_CHUNK = 1 << 17  # weights that are packed together, so that temporaries stay in the cache


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """An immutable `[depth, columns]` matrix. A program takes its `words` as an int32 parameter.

    They are the same on every processor, so they and the `packing` are all that has to be stored.
    """

    packing: Packing
    words: Array = field(repr=False)

    def __post_init__(self) -> None:
        try_instructions(self.packing.traits.operand)

    @staticmethod
    def pack(matrix: Array, precision: str) -> PackedMatrix:
        """The matrix may have any strides. It is read a few columns at a time, and never copied whole."""
        if precision not in PRECISIONS:
            raise ValueError(f"the precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        if matrix.dtype != np.float32 or matrix.ndim != 2 or not matrix.size:
            raise ValueError(f"expected a float32 matrix with elements, got {matrix.dtype}{list(matrix.shape)}")
        packing = Packing(precision, *matrix.shape)
        words = lasting(packing.words, np.int32)
        depth, step = packing.depth, min(len(words), max(4, _CHUNK // (packing.depth * STRIP)))
        chunk = np.zeros((packing.blocks * packing.traits.block, step * STRIP), np.float32)
        for start in range(0, len(words), step):
            part = matrix[:, start * STRIP : (start + step) * STRIP]
            chunk[:depth, : part.shape[1]], chunk[:depth, part.shape[1] :] = part, 0
            try:
                (encoded,) = _packer(precision)(chunk.reshape(packing.blocks, -1, step, STRIP))
            except CheckError:
                raise ValueError("the weights are not all finite") from None
            words[start : start + step] = encoded[: len(words) - start]
        words.flags.writeable = False
        return PackedMatrix(packing, words)

    @property
    def precision(self) -> str:
        return self.packing.precision

    @property
    def shape(self) -> tuple[int, int]:
        return self.packing.depth, self.packing.columns

    @property
    def nbytes(self) -> int:
        return self.words.nbytes

    def unpack(self) -> Array:
        """The rounded weights, as a new float32 matrix."""
        (padded,) = _unpacker(self.precision)(self.words, depth=self.packing.depth)
        return np.ascontiguousarray(padded.reshape(len(padded), -1)[:, : self.packing.columns])


@functools.cache
def _packer(precision: str) -> Executable:
    traits = PRECISIONS[precision]
    weights = param("float32", (dim("blocks"), traits.block, dim("strips"), STRIP))
    return compile_program(Program([weights], [encode(weights, traits)], checks=[everywhere(abs(weights) < math.inf)]))


@functools.cache
def _unpacker(precision: str) -> Executable:
    words = param("int32", (dim("strips"), dim("lines"), STRIP))
    return compile_program(Program([words], [decode(words, PRECISIONS[precision], dim("depth"))]))
