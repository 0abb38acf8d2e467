"""Losses and metrics."""

from __future__ import annotations

from typing import Any

from sot_executor.graph import Sizes, Var
from sot_executor.graph.sizes import product
from sot_executor.ops.registry import composite, define, shape_of
from sot_executor.ops.shape_rules import (
    Shape,
    agree,
    all_alike,
    axis_of,
    broadcast,
    common_shape,
    pattern,
    replaced,
    require,
    scalar,
)

define("sigmoid_cross_entropy_with_logits", "x label weight normalize ignored", all_alike)
define("huber_loss", "x label delta", all_alike)
define("bce_loss", "x label", all_alike, fallible=True)
define("log_loss", "x label epsilon", pattern("n1,n1->n1"))
define("warpctc", "x label lengths label_lengths", pattern("tbc,bl,b,b->b1"), fallible=True)
define("warprnnt", "x label lengths label_lengths", pattern("btuc,bl,b,b->b"), fallible=True)
define("hsigmoid_loss", "x label", lambda s, x: (x.shape[0], 1), fallible=True)
define("accuracy", "x indices label", pattern("bk,bk,b1->,,"), fallible=True)
composite("metric.accuracy", "x label;", scalar)


@shape_of("cross_entropy_with_softmax", "x label; is_soft use_softmax is_stable ignored axis", fallible=True)
def cross_entropy(s: Sizes, x: Var, label: Var, is_soft: bool, axis: int) -> list[Shape]:
    losses = replaced(x.shape, axis_of(s, axis, len(x.shape)), 1)
    agree(s, x.shape if is_soft else losses, label.shape)
    return [x.shape, losses]


@shape_of("nll_loss", "x label weight; ignored reduction", fallible=True)
def nll_loss(s: Sizes, x: Var, reduction: str) -> list[Shape]:
    return [replaced(x.shape, 1) if reduction == "none" else (), ()]


@shape_of("kldiv_loss", "x label; reduction is_logarithm")
def kl_divergence(s: Sizes, x: Var, label: Var, reduction: str) -> Shape:
    shape = common_shape(s, x, label)
    return shape if reduction == "none" else ()


@shape_of("label_smooth", "label prior; epsilon")
def label_smooth(s: Sizes, label: Var, prior: Var | None) -> Shape:
    require(prior is None or s.equal(product(prior.shape), label.shape[-1]))
    return label.shape


def _composite_loss(name: str, signature: str, kept: slice) -> None:
    """`kept` picks the axes of its tensors that the loss has before it is reduced."""

    def rule(s: Sizes, reduction: str, **tensors: Any) -> Shape:
        return broadcast(s, **tensors)[kept] if reduction == "none" else ()

    composite(f"nn.functional.{name}", f"{signature} reduction='mean'", rule)


_composite_loss("gaussian_nll_loss", "x label variance full=False epsilon=1e-6", slice(None))
_composite_loss("multi_label_margin_loss", "x label", slice(1))
_TRIPLET = "x positive negative distance_function=None margin=1.0 swap=False"
_composite_loss("triplet_margin_with_distance_loss", _TRIPLET, slice(-1))
