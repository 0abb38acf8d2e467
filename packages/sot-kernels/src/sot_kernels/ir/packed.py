"""Operations on a packed matrix. `words` is its int32 data, and `packing` its form."""

from __future__ import annotations

from sot_kernels.ir.composites import clamp
from sot_kernels.ir.precisions import CODE_ZERO, STRIP, Packing
from sot_kernels.ir.primitives import require
from sot_kernels.ir.values import Value, bitcast, cast, const, iota, make, reshape, take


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

    weights = packing.traits.read(line, cast(iota(packing.depth), "int32"))
    if not packing.traits.has_scales:
        return bitcast(weights, "float32")
    return cast(weights - CODE_ZERO, "float32") * bitcast(line(const(0, "int32")), "float32")


def unpack(words: Value, packing: Packing) -> Value:
    """The rounded weights, as `[depth, columns]`. A product with them is compiled as `packed_matmul`."""
    return make("unpack", [words], packing)
