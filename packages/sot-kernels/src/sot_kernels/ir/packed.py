"""Operations on a packed matrix. `words` is its int32 data, and `packing` its form."""

from __future__ import annotations

from collections.abc import Callable

from sot_kernels.ir.composites import clamp
from sot_kernels.ir.precisions import CODE_ZERO, STRIP, Packing, Precision
from sot_kernels.ir.primitives import require
from sot_kernels.ir.sizes import Size
from sot_kernels.ir.values import Value, bitcast, cast, const, iota, make, reshape, take, transpose


def packed_matmul(x: Value, words: Value, packing: Packing) -> Value:
    """`[..., depth]` times the matrix. Below float32, the activations are rounded as the product runs."""
    return make("packed_matmul", [x, words], packing)


def packed_columns(words: Value, packing: Packing, indices: Value) -> Value:
    """The columns with these numbers, as `[*indices, depth]`. An embedding table is packed as its transpose."""
    require(words.type == ("int32", packing.words), f"expected the words of {packing}")
    columns = clamp(reshape(indices, (*indices.shape, 1)), 0, packing.columns - 1)
    starts = (columns >> STRIP.bit_length() - 1) * (packing.words[1] * STRIP) + (columns & STRIP - 1)

    def line(numbers: Value) -> Value:
        return take(reshape(words, [words.size]), starts + cast(numbers, "int64") * STRIP)

    return _weights(packing.traits, line, iota(packing.depth))


def decode(words: Value, traits: Precision, depth: Size) -> Value:
    """Every weight, as `[depth, strips, 16]`, in ordinary primitives."""
    lines = transpose(words, (1, 0, 2))

    def line(numbers: Value) -> Value:
        return take(lines, cast(reshape(numbers, [numbers.size]), "int64"))

    return _weights(traits, line, reshape(iota(depth), (depth, 1, 1)))


def unpack(words: Value, packing: Packing) -> Value:
    """The rounded weights, as `[depth, columns]`. A product with them is compiled as `packed_matmul`."""
    return make("unpack", [words], packing)


def _weights(traits: Precision, line: Callable[[Value], Value], steps: Value) -> Value:
    weights = traits.read(line, cast(steps, "int32"))
    if not traits.has_scales:
        return bitcast(weights, "float32")
    return cast(weights - CODE_ZERO, "float32") * bitcast(line(const(0, "int32")), "float32")
