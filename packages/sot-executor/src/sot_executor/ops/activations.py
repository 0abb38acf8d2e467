"""Activation functions."""

from __future__ import annotations

from sot_executor.graph import Sizes, Var
from sot_executor.graph.sizes import product
from sot_executor.ops.registry import define, shape_of
from sot_executor.ops.shape_rules import Shape, common_shape, divided, image_of, like_x, replaced, require

# A layer's `act` argument names an op of Paddle's older API.
LEGACY = "relu relu6 leaky_relu sigmoid tanh softmax gelu swish silu mish hard_swish hard_sigmoid".split()

define(" ".join(f"legacy.{name}" for name in LEGACY), "x;", like_x)
define("hardswish logsigmoid relu relu6 sigmoid silu softsign swish tanh_shrink", "x", like_x)
define("celu elu", "x alpha", like_x)
define("gelu", "x approximate=False", like_x)
define("hardshrink mish softshrink", "x threshold", like_x)
define("hardsigmoid", "x slope offset", like_x)
define("hardtanh", "x low high", like_x)
define("leaky_relu", "x slope", like_x)
define("selu", "x scale alpha", like_x)
define("softplus", "x beta=1 threshold=20", like_x)
define("stanh", "x inner_scale outer_scale", like_x)
define("thresholded_relu", "x threshold value", like_x)


@shape_of("prelu", "x slopes; layout mode")
def prelu(s: Sizes, x: Var, slopes: Var, layout: str, mode: str) -> Shape:
    channels = image_of(x, layout)[0] if x.shape[1:] else 1
    require(s.equal(product(slopes.shape), {"all": 1, "channel": channels}[mode]))
    return x.shape


@shape_of("maxout", "x; groups axis")
def maxout(s: Sizes, x: Var, groups: int, axis: int) -> Shape:
    return replaced(x.shape, axis % len(x.shape), divided(s, x.shape[axis], groups))


@shape_of("swiglu", "x y")
def swiglu(s: Sizes, x: Var, y: Var | None) -> Shape:
    return common_shape(s, x, y) if y else maxout(s, x, 2, -1)
