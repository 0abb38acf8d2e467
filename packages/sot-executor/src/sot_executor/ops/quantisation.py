"""The rounding that Paddle puts into a model while it is trained or calibrated, and once it is converted.

Each layer names a new tensor and branches on its statistics, so its own code runs as one op.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from paddle.nn.quant import format as converted
from paddle.nn.quant import quant_layers as layers
from paddle.quantization.quanters.abs_max import FakeQuanterWithAbsMaxObserverLayer

from sot_executor.graph import Sizes, Var
from sot_executor.graph.ir import tensors_in
from sot_executor.ops.registry import define
from sot_executor.ops.shape_rules import Shape, like_x, require


@dataclass(frozen=True)
class Quantiser:
    op: str
    forward: Callable[..., Any]
    state: tuple[str, ...]  # the layer's attributes that `forward` reads, which follow `x` among the op's arguments

    def __call__(self, x: Any, *state: Any) -> Any:
        return self.forward(SimpleNamespace(**dict(zip(self.state, state, strict=True))), x)


def _quantiser(op: str, forward: Any, state: str, shape: Callable[..., Shape] = like_x, **traits: Any) -> Quantiser:
    define(op, f"x {state}".replace(" _", " "), shape, **traits)
    return Quantiser(op, forward, (*state.replace(";", "").split(),))


def _averages(scale: Var, accum: Var, state: Var, training: bool) -> list[Var]:
    return tensors_in([scale, accum, state]) if training else []


def _by_channel(s: Sizes, x: Var, scales: Var) -> Shape:
    require(len(scales.shape) < 2)  # those of groups broadcast
    return x.shape


_AVERAGED = "_scale _accum _state; _moving_rate training"
_LARGEST = "_scale; _quant_bits _reduce_type _scale_name _dtype"
_LINEAR = "_scales _zero_point; _quant_axis _bit_length _qmin _qmax _group_size"
QUANTISERS = [
    _quantiser(
        "fake_quantise",
        FakeQuanterWithAbsMaxObserverLayer.dynamic_forward,
        f"{_AVERAGED} _bit_length",
        writes=_averages,
    ),
    _quantiser(
        "fake_quantise_by_average",
        layers.FakeQuantMovingAverageAbsMax.forward,
        f"{_AVERAGED} _quant_bits _reduce_type",
        writes=_averages,
    ),
    _quantiser(
        "observe_average", layers.MovingAverageAbsMaxScale.forward, f"{_AVERAGED} _reduce_type", writes=_averages
    ),
    _quantiser("fake_quantise_by_largest", layers.FakeQuantAbsMax.forward, _LARGEST, writes="scale"),
    _quantiser(
        "fake_quantise_by_channel",
        layers.FakeQuantChannelWiseAbsMax.forward,
        f"{_LARGEST} _channel_num _quant_axis",
        writes="scale",
    ),
    _quantiser("quantise", converted.LinearQuanter.forward, _LINEAR, _by_channel, fallible=True),
    _quantiser("dequantise", converted.LinearDequanter.forward, _LINEAR, _by_channel, fallible=True),
]
