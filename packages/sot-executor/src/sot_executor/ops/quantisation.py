"""The rounding that `paddle.quantization` puts into a model while it is trained or calibrated."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from paddle.quantization.quanters.abs_max import FakeQuanterWithAbsMaxObserverLayer

from sot_executor.graph.ir import tensors_in
from sot_executor.ops.registry import define
from sot_executor.ops.shape_rules import like_x

FAKE_QUANTISE = "fake_quantise"
QUANTER_FORWARD: Callable[..., Any] = FakeQuanterWithAbsMaxObserverLayer.dynamic_forward
QUANTER_STATE = ("_scale", "_accum", "_state", "_moving_rate", "_bit_length", "training")

define(
    FAKE_QUANTISE,
    "x scale accum state; moving_rate bit_length training",
    like_x,
    writes=lambda scale, accum, state, training: tensors_in([scale, accum, state]) if training else [],
)


def fake_quantise(x: Any, *state: Any) -> Any:
    """The layer's own code, which names a new tensor and branches on its statistics, as one op."""
    return QUANTER_FORWARD(SimpleNamespace(**dict(zip(QUANTER_STATE, state, strict=True))), x)
