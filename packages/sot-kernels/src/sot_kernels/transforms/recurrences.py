"""Packing the live weights of a recurrence once, for all its turns."""

from __future__ import annotations

from sot_kernels.ir.precisions import STRIP, Packing
from sot_kernels.ir.sizes import estimate, may_exceed
from sot_kernels.ir.sliding import pad
from sot_kernels.ir.values import Value, make, reshape, transpose

_FEW_TURNS = 3  # these do not repay the copy


def packed_weights(states: Value, initial: Value, weights: Value, *sequences: Value) -> Value | None:
    if states.attrs[2] or weights.dtype != "float32" or not may_exceed(sequences[0].shape[0], _FEW_TURNS):
        return None
    depth, columns = map(estimate, weights.shape)  # both are constants
    strips, lines, _ = (packing := Packing("float32", depth, columns)).words
    padded = pad(weights, [(0, lines - depth), (0, -columns % STRIP)])
    words = make("copy", [transpose(reshape(padded, (lines, strips, STRIP)), (1, 0, 2))])
    return make("recurrence", [initial, words, *sequences], *states.attrs[:2], packing)
