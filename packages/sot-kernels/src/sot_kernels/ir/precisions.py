"""How a constant matrix is stored at each precision, and what a product with it means.

A packed matrix is cut into strips of 16 columns, and a strip is a run of lines with one 32-bit word for each column.
A word holds one, two, four or eight neighbouring steps of the depth. That is the order in which FMA, VNNI, AMX and
Arm's dot products all want their operand, so it depends on neither the processor nor the number of rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

STRIP = 16  # columns
GROUP = 64  # steps of the depth: this many activations share a scale
CODE_ZERO = 128  # the 8-bit code of a weight that is 0
LARGEST_CODE = 127  # of an activation
LEAST_PEAK = 2.0**-119  # a group's largest magnitude counts as at least this, so that its scale is a normal number

_Line = Callable[[Any], Any]  # a column's words in the lines with these numbers


@dataclass(frozen=True)
class Precision:
    name: str
    operand: str  # the precision in which it is multiplied, and to which the activations are rounded
    block: int  # the depth is padded to a multiple of this
    lines: int  # that hold a block
    # The weights at the steps `k`, as int32 arrays or values: the bits of a float32, or else an 8-bit code.
    read: Callable[[_Line, Any], Any]

    @property
    def has_scales(self) -> bool:
        """Whether a strip begins with a line of float32 scales, by which its codes are multiplied."""
        return self.operand == "int8"


def _bfloat16(line: _Line, k: Any) -> Any:
    return line(k >> 1) >> ((k & 1) << 4) << 16


def _int8(line: _Line, k: Any) -> Any:
    return _byte(line(1 + (k >> 2)), k & 3)


def _int4(line: _Line, k: Any) -> Any:
    """Sixteen evenly spaced 8-bit codes, so it runs on the same instructions as int8.

    A block's first line has the step and the lowest code of each half. The others hold four weights in their low
    nibbles, and the next four in their high ones.
    """
    first, half = 1 + 9 * (k >> 6), (k >> 4) & 2
    nibble = (_byte(line(first + 1 + ((k >> 3) & 7)), k & 3) >> (k & 4)) & 15
    return nibble * _byte(line(first), half) + _byte(line(first), half + 1)


def _byte(word: Any, position: Any) -> Any:
    return (word >> (position << 3)) & 255


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("float32", "float32", 16, 16, lambda line, k: line(k)),
        Precision("bfloat16", "bfloat16", 32, 16, _bfloat16),
        Precision("int8", "int8", GROUP, 16, _int8),
        Precision("int4", "int8", GROUP, 9, _int4),
    )
}


class Packing(NamedTuple):
    """The form of a packed matrix, without its data."""

    precision: str
    depth: int
    columns: int

    @property
    def traits(self) -> Precision:
        return PRECISIONS[self.precision]

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.traits.block)

    @property
    def words(self) -> tuple[int, int, int]:
        """The shape of its int32 data: strips, lines and columns."""
        return -(-self.columns // STRIP), self.traits.has_scales + self.blocks * self.traits.lines, STRIP


def unpacked(words: NDArray[Any], packing: Packing) -> NDArray[np.float32]:
    steps = np.arange(packing.depth, dtype=np.int32)[:, None, None]
    weights = packing.traits.read(lambda numbers: words.swapaxes(0, 1)[numbers.ravel()], steps)
    if packing.traits.has_scales:
        weights = (weights - CODE_ZERO).astype(np.float32) * words[:, 0].view(np.float32)
    return np.asarray(weights).view(np.float32).reshape(packing.depth, -1)[:, : packing.columns]


def packed_product(x: NDArray[Any], words: NDArray[Any], packing: Packing) -> NDArray[Any]:
    """A processor with no bfloat16 instruction does not round the activations, which only brings it nearer float32."""
    return np.asarray(_ROUNDINGS[packing.traits.operand](x) @ unpacked(words, packing))


def bfloat16_bits(x: NDArray[np.float32]) -> NDArray[np.uint32]:
    """Rounded to the nearest even, in the high half of each word."""
    bits = x.view(np.uint32)
    return np.asarray((bits + (0x7FFF + (bits >> 16 & 1))) & 0xFFFF0000)


def _in_groups(x: NDArray[Any]) -> NDArray[Any]:
    """One infinity or NaN spoils the scale of its group, and so all of its row's results."""
    depth = x.shape[-1]
    groups = np.pad(x.reshape(-1, depth), [(0, 0), (0, -depth % GROUP)]).reshape(-1, GROUP)
    peaks = np.maximum(np.abs(groups).max(1, keepdims=True), np.float32(LEAST_PEAK))
    rounded = np.rint(groups * (LARGEST_CODE / peaks)) * (peaks * np.float32(1 / LARGEST_CODE))
    return np.asarray(rounded).reshape(*x.shape[:-1], -1)[..., :depth]


_ROUNDINGS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "float32": lambda x: x,
    "bfloat16": lambda x: np.where(np.isnan(x), x, bfloat16_bits(x).view(np.float32)),
    "int8": _in_groups,
}
