"""Constant matrices, rounded and laid out once for the products that read them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sot_kernels.arrays import lasting
from sot_kernels.ir.precisions import CODE_ZERO, GROUP, LEAST_PEAK, PRECISIONS, STRIP, Packing, bfloat16_bits, unpacked
from sot_kernels.ir.primitives import Array
from sot_kernels.trials import try_instructions

FORMAT = 1  # of the stored state
_CHUNK = 1 << 16  # weights that are packed together, so that NumPy's temporaries stay in the cache
_LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")
_INT4_RANGE = 15.5  # steps that a group may span: its extremes are clipped a little
_PEAKS = LEAST_PEAK, float.fromhex("0x1.fffp127")  # of a column, so that its scale is normal and no weight overflows


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """An immutable `[depth, columns]` matrix. A program takes its `words` as an int32 parameter."""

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
        for strips, columns in _chunks(packing):
            part = matrix[:, columns]
            padded = np.zeros((packing.blocks * packing.traits.block, len(words[strips]) * STRIP), np.float32)
            padded[: packing.depth, : part.shape[1]] = part
            if not np.isfinite(padded).all():
                raise ValueError("the weights are not all finite")
            lines = _ENCODERS[precision](padded).view(np.int32)
            words[strips] = lines.reshape(len(lines), -1, STRIP).swapaxes(0, 1)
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
        matrix = np.empty(self.shape, np.float32)
        for strips, columns in _chunks(self.packing):
            part = matrix[:, columns]
            part[...] = unpacked(self.words[strips], self.packing._replace(columns=part.shape[1]))
        return matrix

    def __reduce__(self) -> tuple[Callable[..., PackedMatrix], tuple[Any, ...]]:
        data = self.words.astype("<i4", copy=False).tobytes()
        return restore, (FORMAT, *self.packing, data, _checksum(self.packing, data))

    def __deepcopy__(self, memo: object) -> PackedMatrix:
        return self


def restore(number: int, *state: Any) -> PackedMatrix:
    """Pickles name this function. Raises `ValueError` if the state is damaged, or is of a later format."""
    if number != FORMAT:
        raise ValueError(f"these weights are stored in format {number!r}, and this version reads format {FORMAT}")
    *form, data, checksum = state
    if len(form) != len(Packing._fields) or not isinstance(data, bytes) or _checksum(Packing(*form), data) != checksum:
        raise ValueError("the stored weights are damaged")
    packing = Packing(*form)
    stored = np.frombuffer(data, "<i4").reshape(packing.words)
    words = lasting(packing.words, np.int32)
    words[...] = stored
    words.flags.writeable = False
    return PackedMatrix(packing, words)


def _checksum(packing: Packing, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(repr(tuple(packing)).encode()))


def _chunks(packing: Packing) -> Iterator[tuple[slice, slice]]:
    """Some strips, and their columns."""
    step = max(4, _CHUNK // (packing.depth * STRIP))
    for start in range(0, packing.words[0], step):
        yield slice(start, start + step), slice(start * STRIP, (start + step) * STRIP)


def _bfloat16(weights: Array) -> Array:
    bits = bfloat16_bits(weights.clip(-_LARGEST_BFLOAT16, _LARGEST_BFLOAT16))
    return np.asarray(bits[::2] >> 16 | bits[1::2])


def _int8(weights: Array) -> Array:
    scales, codes = _codes(weights)
    return np.concatenate([scales, _interleaved(np.rint(codes))])


def _int4(weights: Array) -> Array:
    scales, codes = _codes(weights)
    halves, width = codes.reshape(-1, GROUP // 2, codes.shape[1]), codes.shape[1]
    steps, lowest = _levels(halves)
    nibbles = _nearest(halves, steps, lowest).reshape(-1, 2, 4, width)
    heads = _interleaved(np.concatenate([steps, lowest], 1)).reshape(-1, 1, width)
    bodies = _interleaved(nibbles[:, 0] + 16 * nibbles[:, 1]).reshape(len(heads), -1, width)
    return np.concatenate([scales, np.concatenate([heads, bodies], 1).reshape(-1, width)])


def _codes(weights: Array) -> tuple[Array, Array]:
    """The bits of each column's scale, and codes from 1 to 255 that are not yet rounded."""
    scales = np.abs(weights).max(0, keepdims=True).clip(*_PEAKS) / (CODE_ZERO - 1)
    return scales.view(np.uint32), weights * (1 / scales) + CODE_ZERO


def _levels(codes: Array) -> tuple[Array, Array]:
    """The step and the lowest of sixteen codes that suit each group, along the middle axis."""
    low, high = codes.min(1, keepdims=True), codes.max(1, keepdims=True)
    finer = np.floor((high - low) * (1 / _INT4_RANGE)).clip(1, 15)
    (steps, lowest, errors), coarser = (_fitted(codes, (low + high) / 2, steps) for steps in (finer, finer + 1))
    return np.where(errors <= coarser[2], steps, coarser[0]), np.where(errors <= coarser[2], lowest, coarser[1])


def _fitted(codes: Array, middle: Array, steps: Array) -> tuple[Array, Array, Array]:
    """The steps, the lowest code that leaves no error on average, and the sum of the squared errors."""
    lowest = middle - 7.5 * steps
    errors = (codes - lowest) * (1 / steps)
    errors -= np.rint(errors).clip(0, 15)
    mean = errors.mean(1, keepdims=True)
    best = np.rint(lowest + mean * steps).clip(1, 255 - 15 * steps)
    errors -= (best - lowest) / steps
    return steps, best, np.einsum("gkc,gkc->gc", errors, errors)[:, None] * steps**2


def _nearest(codes: Array, steps: Array, lowest: Array) -> Array:
    return np.asarray(np.rint((codes - lowest) * (1 / steps)).clip(0, 15))


def _interleaved(numbers: Array) -> Array:
    """Each four rows of bytes as one row of words."""
    rows = numbers.astype(np.int32).view(np.uint32).reshape(-1, 4, numbers.shape[-1])
    return np.asarray(rows[:, 0] | rows[:, 1] << 8 | rows[:, 2] << 16 | rows[:, 3] << 24)


# From a padded float32 matrix to its lines of words.
_ENCODERS: dict[str, Callable[[Array], Array]] = {
    "float32": lambda weights: weights,
    "bfloat16": _bfloat16,
    "int8": _int8,
    "int4": _int4,
}
