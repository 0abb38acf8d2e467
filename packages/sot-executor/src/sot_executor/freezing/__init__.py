"""`sot.freeze`: a private copy of a layer, whose weights may be folded, packed and rounded once."""

from __future__ import annotations

from typing import TypeVar, cast

from paddle import nn

from sot_executor.api import symbolic_translate, untranslated
from sot_executor.freezing.copying import frozen_copy
from sot_executor.freezing.policy import PRECISIONS
from sot_executor.layers import Translated

L = TypeVar("L", bound=nn.Layer)


def freeze(layer: L, *, precision: str = "float32") -> L:
    """Return a translated copy of `layer` for inference, which owns its weights. `layer` is left as it was.

    Args:
        layer: Any `Layer`. The copy is in evaluation mode, records no gradients, and cannot be changed.
        precision: "float32", "bfloat16", "int8" or "int4". `sot.explain` lists the weights that keep more bits.
    """
    if not isinstance(layer, nn.Layer):
        raise TypeError(f"freeze needs a Layer, not {type(layer).__name__}: freeze the layer, and call its methods")
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"there is no precision {precision!r}: use one of {', '.join(map(repr, PRECISIONS))}")
    translate = layer._sot_translate if isinstance(layer, Translated) else symbolic_translate  # keeps its options
    return cast(L, translate(frozen_copy(untranslated(layer), precision)))
