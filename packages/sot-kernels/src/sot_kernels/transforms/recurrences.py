"""Packing the live weights of a recurrence once, for all its turns."""

from __future__ import annotations

from sot_kernels.ir.sizes import may_exceed
from sot_kernels.ir.values import Value, make
from sot_kernels.transforms.constant_products import in_strips

_FEW_TURNS = 3  # these do not repay the copy


def packed_weights(states: Value, initial: Value, weights: Value, *sequences: Value) -> Value | None:
    if states.attrs[2] or weights.dtype != "float32" or not may_exceed(sequences[0].shape[0], _FEW_TURNS):
        return None
    strips, packing = in_strips(weights)
    words = make("copy", [strips])
    return make("recurrence", [initial, words, *sequences], *states.attrs[:2], packing)
